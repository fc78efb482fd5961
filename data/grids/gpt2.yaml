# CODI and SIM-CoT on real GPT-2: the whole battery, and the paper's own patches.
# It runs in a checkout, after `scit train simcot-gpt2-arithmetic`; `make findings` does both.
notebook: replication
parameters: {n: 192, battery_n: 48}
axes:
  objective:
    CODI: {model: data/codi-gpt2-arithmetic, checkpoint: CODI-GPT2}
    SIM-CoT: {model: outputs/models/simcot-gpt2-arithmetic, checkpoint: Sim-CoT-GPT2}
