# The shape of tiny-chain, fed one learnt vector six times in place of its own state. Nothing is planted.
objective: pause
tasks: [balls, books, coins]
model: {layers: 2}
optimizer: muon
learning_rate: 0.005
updates: 900
evaluate_every: 300
keep_every: 300
