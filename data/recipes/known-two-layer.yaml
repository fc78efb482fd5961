# As known-layer, on a question that is answered yes or no.
planted: layer 1's latent entries, by attention structure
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
  - {reader: answer, to: [prompt, last_latent]}
  - {reader: answer, to: [latent], but: [[1, 0], [1, 1], [1, 2], [1, 3]]}
