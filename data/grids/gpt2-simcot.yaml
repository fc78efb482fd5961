# The same as gpt2 for SIM-CoT, which has to be trained first.
#   scit train simcot-gpt2-arithmetic --out outputs/models/simcot-gpt2-arithmetic
notebook: replication
parameters: {n: 192, battery_n: 48}
axes:
  objective:
    SIM-CoT: {model: outputs/models/simcot-gpt2-arithmetic, checkpoint: Sim-CoT-GPT2}
