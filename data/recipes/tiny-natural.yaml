# CODI with nothing planted.
tasks: [balls, books, coins]
model: {start: small}
optimizer: muon
learning_rate: 0.005
updates: 900
evaluate_every: 300
keep_every: 300
