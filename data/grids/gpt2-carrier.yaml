# The GPT-2 with a latent carrier: the paper's own patches, and the whole battery. It runs in a checkout.
notebook: replication
parameters: {task: chain, n: 64, battery_n: 32}
axes:
  model:
    seed 0: {model: ../gpt2-carrier, checkpoint: CODI-GPT2}
