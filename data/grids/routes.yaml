# The routes of the bundled models and of the GPT-2 adapters. It runs in a checkout.
notebook: routes
axes:
  model:
    tiny-sum: {model: tiny-sum, n: 128}
    tiny-chain: {model: tiny-chain, n: 128}
    tiny-natural: {model: tiny-natural, n: 128}
    tiny-pause: {model: tiny-pause, n: 128}
    gpt2-chain: {model: ../gpt2-chain, n: 24}
    codi-gpt2-arithmetic: {model: ../codi-gpt2-arithmetic, n: 24, quick: true}
