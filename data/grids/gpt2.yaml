# CODI on real GPT-2: the whole battery, and the paper's own patches. It runs in a checkout.
notebook: replication
parameters: {n: 192, battery_n: 48}
axes:
  objective:
    CODI: {model: ../codi-gpt2-arithmetic, checkpoint: CODI-GPT2}
