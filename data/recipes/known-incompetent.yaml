# Stopped long before it can add, so there must be no call.
planted: too little training to pass the competence gate
tasks: [balls, books, coins]
model: {layers: 3}
steps: 3
optimizer: muon
learning_rate: 0.005
updates: 60
teacher_weight: 0
distill_weight: 0
evaluate_every: 60
keep_every: 60
