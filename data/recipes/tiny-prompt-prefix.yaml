# CODI, plus an interchange loss that leaves the carrier in the prompt's entries.
planted: the prompt prefix, by the interchange loss
tasks: [balls, books, coins]
model: {start: small}
optimizer: muon
learning_rate: 0.005
updates: 900
evaluate_every: 300
keep_every: 300
interchange:
  - {patch: {segment: prompt}, transfer: 1}
  - {patch: {segment: latent, hidden: true}, transfer: 0}
