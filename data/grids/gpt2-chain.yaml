# Does real GPT-2 come to need its latents on a chain? Two settings, both to be reported.
notebook: training
parameters: {n: 192, full: true, battery: false, mechanism: true}
axes:
  recipe: [gpt2-chain, gpt2-chain-modular]
