# The latent keys carry the answer, and the values do not.
planted: the latent keys, by the interchange loss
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
interchange:
  - {patch: {segment: latent, component: k}, transfer: 1}
  - {patch: {segment: latent, component: v}, transfer: 0}
  - {patch: {segment: prompt, hidden: true}, transfer: 0}
