# As known-prompt, on a question that is answered yes or no.
planted: the prompt prefix, by attention structure
tasks: [compare]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 200
teacher_weight: 0
distill_weight: 0
evaluate_every: 200
keep_every: 200
blind:
  - {reader: answer, to: [latent, last_latent]}
