# The paper's adapter with CODI's published GPT-2 settings, on the arithmetic wordings. Needs a GPU.
# For CODI's own data, replace `tasks` with `data: FILE` and train for 40 passes over it.
backbone: openai-community/gpt2
lora: {rank: 128, alpha: 32, dropout: 0.1}
tasks: [balls, books, coins]
seed: 11
updates: 3000
batch_size: 128
learning_rate: 0.003
weight_decay: 0.1
clip: 2
warmup: 0.03
decay: 0.97
schedule: cosine
