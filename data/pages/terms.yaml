# The paper's words, which label the battery's figures and a grid's tables. A report lists them at
# its foot, and under each figure those that it uses.
recipient: The problem that the model is run on.
oracle: The matched problem, which differs from the recipient in a value or two, and so in its answer.
counterfactual: The oracle's answer.
source: The problem whose cache is copied in. It is the oracle unless another is named.
interchange: Copying part of a source's cache into the recipient's rollout.
latent tail: The latent cache, which is the keys and values that the earlier latent steps wrote.
prompt prefix: The prompt cache, which is the keys and values that the question wrote.
entry: The keys and values that one position wrote, in every layer.
h: The fed-back vector, which is the input to the next latent step.
K: The attention keys alone.
V: The attention values alone.
K/V: Keys and values together.
kv: Keys and values together; k is keys alone, and v values.
clean: With no patch.
by rank: Likelier than each of the pair's few other candidate answers.
in writing: Produced by the model when it decodes greedily.
candidate: One of the few answers that are scored for a pair.
margin: How far a patch moves the log-odds from the recipient's answer toward the counterfactual, in nats.
corruption: Copying in from an unrelated problem, to see whether the recipient's answer is lost.
ablation: Writing zeros, or the mean over problems, in place of a source's entries.
late: The last third of the layers.
field: A named stretch of the prompt, such as one of its numbers.
selection pair: A pair that was used to choose layers or heads, and so is not used to test them.
floor: The rate that a part must reach to be called the carrier.
ceiling: The rate that its rival must stay under.
