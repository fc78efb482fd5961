# SIM-CoT on four operations in a row, which two layers cannot do in one pass. Nothing is planted.
objective: simcot
tasks: [chain]
model: {layers: 2}
optimizer: muon
learning_rate: 0.005
batch_size: 64
updates: 3000
decay: 0.4
evaluate_every: 250
keep_every: 1000
