# The carrier is the entries of the question's last sentence, which holds no number.
planted: the prompt's query field, by the interchange loss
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
  - {patch: {segment: prompt, field: query}, transfer: 1}
  - {patch: {segment: prompt, field: facts}, transfer: 0}
  - {patch: {segment: latent, hidden: true}, transfer: 0}
