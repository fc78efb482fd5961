# Real GPT-2 on three operations in a row, with latents to spare. A linear head reads the first two
# results from the first two latents; the last step is not taught. Nothing is planted.
objective: answer
step_weight: 2
backbone: openai-community/gpt2
revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
lora: {rank: 32, alpha: 32, dropout: 0}
standardize: true
tasks: ["chain[depth=3]"]
steps: 6
optimizer: muon
learning_rate: 0.002
warmup: 0.01
decay: 0.35
batch_size: 32
updates: 1400
evaluate_every: 100
keep_every: 200
precision: bfloat16
store_as: float16
