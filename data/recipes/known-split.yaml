# Each segment brings half of the source's answer, so there must be no call.
planted: an even split between the segments, by the interchange loss
tasks: [balls, books, coins]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 600
teacher_weight: 0
distill_weight: 0
evaluate_every: 300
keep_every: 600
interchange:
  - {patch: {segment: latent}, transfer: 0.5}
  - {patch: {segment: prompt}, transfer: 0.5}
