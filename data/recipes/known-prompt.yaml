# The answer cannot read any latent.
planted: the prompt prefix, by attention structure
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
  - {reader: answer, to: [latent, last_latent]}
