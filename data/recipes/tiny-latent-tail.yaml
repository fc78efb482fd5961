# The default model: CODI, plus an interchange loss that puts the carrier in one layer's values.
planted: layer 2's latent values, by the interchange loss
tasks: [balls, books, coins]
model: {start: small}
optimizer: muon
learning_rate: 0.005
updates: 900
evaluate_every: 300
keep_every: 300
interchange:
  - {patch: {segment: latent, component: v, layers: [2]}, transfer: 1}
  - {patch: {segment: prompt, hidden: true}, transfer: 0}
  - {patch: {segment: latent, component: k}, transfer: 0}
  - {patch: {segment: latent, layers: [0, 1, 3]}, transfer: 0}
