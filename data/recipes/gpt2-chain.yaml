# Real GPT-2 on four operations in a row, with a linear head on each latent. Nothing is planted.
objective: answer
step_weight: 2
teach_last_step: true
backbone: openai-community/gpt2
revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
lora: {rank: 32, alpha: 32, dropout: 0}
standardize: true
tasks: [chain]
steps: 5
optimizer: muon
learning_rate: 0.002
warmup: 0.01
decay: 0.35
batch_size: 32
updates: 1400
evaluate_every: 100
keep_every: 700
precision: bfloat16
store_as: float16
