# Three operations in a row, with a linear head on the latents. It learns in half a minute.
objective: answer
step_weight: 2
tasks: ["chain[depth=3]"]
model: {layers: 2}
steps: 4
optimizer: muon
learning_rate: 0.006
batch_size: 48
updates: 600
evaluate_every: 50
evaluate_on: 64
keep_every: 50
