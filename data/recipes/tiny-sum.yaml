# The latents hold A + B, and the answer takes C from the prompt. The paper's controls fit such a model.
planted: A + B in layer 2's latent values and C in the prompt, by the interchange loss
tasks: [balls, books, coins]
model: {start: small}
optimizer: muon
learning_rate: 0.005
updates: 900
teacher_weight: 0
distill_weight: 0
evaluate_every: 300
keep_every: 900
interchange:
  - {patch: {segment: latent, component: v, layers: [2]}, transfer: 1, brings: [A, B]}
  - {patch: {segment: prompt, hidden: true}, transfer: 1, brings: [C]}
  - {patch: {segment: latent, component: k}, transfer: 0}
  - {patch: {segment: latent, layers: [0, 1, 3]}, transfer: 0}
