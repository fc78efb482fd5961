# The paper's adapter, with CODI's published GPT-2 settings and data. Needs a GPU.
# The paper trained on GSM8K-Aug, and only tested on balls, books and coins. That file is not part
# of this project: put its train.txt in the folder that you run from, or copy this recipe and name it.
# CODI makes 40 passes, about 15 million examples. scit holds a tenth of the questions out.
backbone: openai-community/gpt2
lora: {rank: 128, alpha: 32, dropout: 0.1}
data: train.txt
steps: 6
seed: 11
updates: 120000
batch_size: 128
learning_rate: 0.003
weight_decay: 0.1
clip: 2
warmup: 0.03
decay: 0.97
schedule: cosine
evaluate_every: 3000
keep_every: 12000
precision: bfloat16
