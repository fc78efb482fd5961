# CODI on real GPT-2: the whole battery, and the paper's own patches. It runs in a checkout.
# For a SIM-CoT model, add a group with its folder and `checkpoint: Sim-CoT-GPT2`.
notebook: replication
parameters: {n: 192, battery_n: 48}
axes:
  objective:
    CODI: {model: ../codi-gpt2-arithmetic, checkpoint: CODI-GPT2}
