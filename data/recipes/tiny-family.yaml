# CODI with nothing planted, from the large start. Give it a task: the carrier map does.
tasks: [three_hop]
optimizer: muon
learning_rate: 0.004
batch_size: 64
updates: 2400
evaluate_every: 300
keep_every: 2400
