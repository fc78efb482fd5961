# The published CODI-GPT2 beside its published accuracy and the paper's Tables 19 to 21 and 57, and a
# direct test of whose C it subtracts. Run it from a folder that holds GSM8K's test.jsonl:
#   scit grid release-check --out outputs/release-check
# 0.437 is the CODI paper's accuracy. Others report 0.419 when no latent step attends to padding.
notebook: release
parameters: {problems: test.jsonl, n: 180}
axes:
  release:
    CODI-GPT2: {model: zen-E/CODI-gpt2, published: 0.437, expected: 0.419}
