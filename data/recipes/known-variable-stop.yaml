# Trained on 3 to 5 latents, with a label-free stopping rule.
planted: the last two latent entries under a variable stop, by the interchange loss
tasks: [balls, books, coins]
model: {layers: 3}
steps: 5
minimum_steps: 3
optimizer: muon
learning_rate: 0.005
updates: 600
teacher_weight: 0
distill_weight: 0
evaluate_every: 300
keep_every: 600
interchange:
  # Only the last two entries have a partner at every pair of stops, so they must hold the answer.
  - {patch: {segment: latent, window: 2}, transfer: 1}
  - {patch: {segment: prompt, hidden: true}, transfer: 0}
