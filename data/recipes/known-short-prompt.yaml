# As known-prompt, but stopped when it gets about half of the problems right.
planted: the prompt prefix, by attention structure
tasks: [balls, books, coins]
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
