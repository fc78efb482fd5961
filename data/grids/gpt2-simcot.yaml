# The paper's own patches for SIM-CoT on real GPT-2, which has to be trained first.
#   scit train simcot-gpt2-arithmetic --out outputs/models/simcot-gpt2-arithmetic
notebook: replication
parameters: {n: 192}
axes:
  objective:
    SIM-CoT: {model: outputs/models/simcot-gpt2-arithmetic, checkpoint: Sim-CoT-GPT2}
