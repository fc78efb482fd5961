# CODI on real GPT-2, with nothing planted, over a narrow range so that it trains on a CPU.
backbone: openai-community/gpt2
lora: {rank: 32, alpha: 32, dropout: 0}
tasks:
  - balls[P=2..12,B=2..12,C=1..6]
  - books[P=2..12,B=2..12,C=1..6]
  - coins[P=2..12,B=2..12,C=1..6]
updates: 600
batch_size: 16
learning_rate: 0.0015
decay: 0.4
evaluate_every: 60
evaluate_on: 48
keep_every: 600
precision: bfloat16
store_as: float16
