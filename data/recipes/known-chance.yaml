# As known-two-layer, but stopped when it has learnt only to say yes or no.
planted: too little training to beat a blind guess
tasks: [compare]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 10
teacher_weight: 0
distill_weight: 0
evaluate_every: 10
keep_every: 10
blind:
  - {reader: answer, to: [prompt, last_latent]}
  - {reader: answer, to: [latent], but: [[1, 0], [1, 1], [1, 2], [1, 3]]}
