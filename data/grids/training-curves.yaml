# When does a tiny chain model's route move into its latents? Every checkpoint of three seeds.
# The step head teaches the latents the first two results. Nothing says what the answer must read.
notebook: training_curves
parameters: {recipe: tiny-steps, keep_every: 25}
axes:
  seed: [0, 1, 2]
