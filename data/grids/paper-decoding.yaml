# Tables 54 and 57: greedy and sampled decoding, on 60 pairs a wording with five samples each.
# The paper used its own checkpoints, which are not public. These are the published ones, so the
# design is the same but the numbers need not be. They are downloaded on first use.
notebook: decoding
parameters: {n: 60, samples: 5, component: v, layers: late, hidden: true}
axes:
  model: [zen-E/CODI-gpt2, internlm/SIM_COT-GPT2-CODI]
  task: [balls, books, coins]
