# The answer reads only the last latent, which reads nothing.
planted: the hidden state alone, by attention structure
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
  - {reader: answer, to: [prompt, latent]}
  - {reader: last_latent, to: [prompt, latent]}
