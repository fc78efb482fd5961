# Changes to protocol.yaml since it was first locked. hashes.json locks this file too.

# GRUs as wide as the Transformer fit their training sets and then miss the gate. The width was
# chosen by the gate alone, on an eleventh partition that the study does not use, before any CKA of
# a narrower GRU was computed: the widest of 4, 8, 16, 32, 64 and 128 at which at least 90% of 16
# adders pass. Nothing about the Transformers changes.
gru_width: 32
