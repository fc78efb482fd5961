# The answer can read two heads' latent entries, and is taught to lean on both alike.
planted: the latent entries of heads 0 and 2 in layer 1, by attention structure
tasks: [balls, books, coins]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 600
teacher_weight: 0
distill_weight: 0
evaluate_every: 300
keep_every: 600
blind:
  - {reader: answer, to: [prompt, last_latent]}
  - {reader: answer, to: [latent], but: [[1, 0], [1, 2]]}
interchange:
  - {patch: {segment: latent, sites: [[1, 0]]}, transfer: 0.5}
