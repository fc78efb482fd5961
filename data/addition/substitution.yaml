# The carry-substitution study, which goes beyond the paper. hashes.json locks this file too.
rank: 4
steps: 80
batch: 48
learning_rate: 0.3
pairs: 384
recipient: independent_a
donors: {adder: independent_b, xor: xor_b, untrained: untrained_b}
