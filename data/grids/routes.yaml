# The routes of the bundled models and of the GPT-2 adapters. It runs in a checkout.
notebook: routes
parameters: {n: 128}
axes:
  model:
    tiny-latent-tail: {model: tiny-latent-tail, task: balls}
    tiny-prompt-prefix: {model: tiny-prompt-prefix, task: balls}
    tiny-sum: {model: tiny-sum, task: balls}
    tiny-natural: {model: tiny-natural, task: balls}
    tiny-pause: {model: tiny-pause, task: balls}
    tiny-chain: {model: tiny-chain}
    tiny-loop: {model: tiny-loop}
    gpt2-chain: {model: ../gpt2-chain, n: 24}
    gpt2-carrier: {model: ../gpt2-carrier, n: 24}
    codi-gpt2-arithmetic: {model: ../codi-gpt2-arithmetic, task: balls, n: 24, quick: true}
