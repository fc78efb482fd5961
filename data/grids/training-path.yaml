# The carrier over training, by latent count, length and seed, with nothing planted.
notebook: training
parameters:
  recipe: tiny-natural
  updates: 1800
  changes: {keep_every: 150, evaluate_every: 150}
  task: balls+books+coins
  n: 192
  full: true
  battery: false
  trace: true
axes:
  setting:
    CODI: {objective: codi}
    CODI, 12 latents: {steps: 12}
    CODI, 16 latents: {steps: 16}
    CODI, twice as long: {updates: 3600, changes: {keep_every: 300, evaluate_every: 300}}
  seed: [0, 1, 2]
