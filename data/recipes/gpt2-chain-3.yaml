# Real GPT-2 on 3 worded operations in a row, with a linear head on each latent. Nothing is planted.
objective: answer
step_weight: 2
backbone: openai-community/gpt2
revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
lora: {rank: 32, alpha: 32, dropout: 0}
tasks: ["chain[depth=3,rendering=words,support=wide]"]
steps: 6
updates: 2400
learning_rate: 0.001
evaluate_every: 200
keep_every: 1200
precision: bfloat16
store_as: float16
