# As known-layer, but stopped when it gets about half of the problems right.
planted: layer 1's latent entries, by attention structure
tasks: [balls, books, coins]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 250
teacher_weight: 0
distill_weight: 0
evaluate_every: 250
keep_every: 250
blind:
  - {reader: answer, to: [prompt, last_latent]}
  - {reader: answer, to: [latent], but: [[1, 0], [1, 1], [1, 2], [1, 3]]}
