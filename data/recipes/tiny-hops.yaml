# Four hops through a fresh table, with a linear head that reads hop k from latent k. Nothing is planted.
objective: answer
step_weight: 1
teach_last_step: true
tasks: [hops]
model: {layers: 2}
steps: 4
optimizer: muon
learning_rate: 0.004
batch_size: 64
updates: 600
evaluate_every: 100
keep_every: 600
