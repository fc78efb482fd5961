# Three bundled models, one verdict each: a check that grids work on this machine.
# The first two have planted carriers, in the latent tail and in the prompt prefix.
notebook: carrier
parameters: {n: 64}
axes:
  model: [tiny-latent-tail, tiny-prompt-prefix, tiny-natural]
