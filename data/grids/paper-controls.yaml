# Table 20 and Figure 5: the late latent values with h, from every source.
# The paper used its own checkpoints, which are not public. These are the published ones, so the
# design is the same but the numbers need not be. They are downloaded on first use.
notebook: semantic_controls
parameters: {n: 60, component: v, layers: late, hidden: true}
axes:
  setting:
    codi-balls: {model: zen-E/CODI-gpt2, task: balls, n: 120}
    codi-books: {model: zen-E/CODI-gpt2, task: books}
    codi-coins: {model: zen-E/CODI-gpt2, task: coins}
    simcot-balls: {model: internlm/SIM_COT-GPT2-CODI, task: balls}
    simcot-books: {model: internlm/SIM_COT-GPT2-CODI, task: books}
    simcot-coins: {model: internlm/SIM_COT-GPT2-CODI, task: coins}
  seed: [0, 1]
