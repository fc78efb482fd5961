# Two blocks, looped four times, on four hops through a fresh table. A linear head reads hop k from
# the stream after loop k, so the order of its steps is supervised. No carrier is planted.
objective: answer
step_weight: 1
teach_last_step: true
tasks: [hops]
model: {layers: 2, loops: 4}
optimizer: muon
learning_rate: 0.004
batch_size: 32
updates: 600
evaluate_every: 100
keep_every: 600
