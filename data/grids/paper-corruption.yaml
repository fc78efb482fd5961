# Tables 21 and 58: matched corruption, on 360 pairs over the three wordings.
# The paper used its own checkpoints, which are not public. These are the published ones, so the
# design is the same but the numbers need not be. They are downloaded on first use.
notebook: corruption
parameters: {task: balls+books+coins, n: 360, component: v}
axes:
  model: [zen-E/CODI-gpt2, internlm/SIM_COT-GPT2-CODI]
