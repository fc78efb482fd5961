# Two layers and six latents, with nothing planted. The depth study sets the task and the objective.
tasks: [hops]
model: {layers: 2}
optimizer: muon
learning_rate: 0.004
updates: 800
evaluate_every: 200
keep_every: 1600
