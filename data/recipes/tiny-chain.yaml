# SIM-CoT on four operations in a row, which two layers cannot do in one pass. Nothing is planted.
objective: simcot
tasks: [chain]
model: {layers: 2}
optimizer: muon
learning_rate: 0.004
batch_size: 64
updates: 1600
evaluate_every: 200
keep_every: 400
