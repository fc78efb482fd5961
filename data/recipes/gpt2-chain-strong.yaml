# The same as gpt2-chain, with an adapter four times as strong and one more latent.
objective: answer
step_weight: 2
backbone: openai-community/gpt2
revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
lora: {rank: 32, alpha: 128, dropout: 0}
standardize: true
tasks: [chain]
steps: 6
optimizer: muon
learning_rate: 0.002
warmup: 0.02
decay: 0.35
batch_size: 16
updates: 900
evaluate_every: 50
evaluate_on: 64
keep_every: 900
store_as: float16
