# SIM-CoT with a linear head on each latent, and nothing planted. The carrier map gives it each task.
objective: simcot
step_weight: 2
teach_last_step: true
tasks: [three_hop]
model: {layers: 2}
optimizer: muon
learning_rate: 0.004
updates: 1200
evaluate_every: 400
keep_every: 3600
