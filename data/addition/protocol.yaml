# The convergence study's settings and definitions. hashes.json locks this file's content, and
# every result records the hash.
width: 128
hidden: 512
blocks: 4
heads: 4
epochs: 500
dropout: 0.05
learning_rates: {transformer: 0.0003, gru: 0.01}
test_accuracy: 0.95
thresholds: [0.0, 0.01]
rotations: 20
core_energy: 0.95
resamples: 2000
permutations: 5000

# Roles with the same `init` start from the same weights. Every role has its own dropout stream.
roles:
  twin_a: {task: addition, data: train_a, init: 0}
  twin_b: {task: addition, data: train_a, init: 0}
  same_data_a: {task: addition, data: train_a, init: 1}
  same_data_b: {task: addition, data: train_a, init: 2}
  same_init_a: {task: addition, data: train_a, init: 3}
  same_init_b: {task: addition, data: train_b, init: 3}
  independent_a: {task: addition, data: train_a, init: 4}
  independent_b: {task: addition, data: train_b, init: 5}
  xor_a: {task: xor, data: train_a, init: 6}
  xor_b: {task: xor, data: train_b, init: 7}
  random_function_a: {task: random_function, data: train_a, init: 8}
  random_function_b: {task: random_function, data: train_b, init: 9}
  shuffled_a: {task: shuffled, data: train_a, init: 10}
  shuffled_b: {task: shuffled, data: train_b, init: 11}

# Outside the 14 roles: two nulls, and a Transformer at the failed learning rate.
extras:
  untrained_a: {task: addition, data: train_a, init: 12, trained: false}
  untrained_b: {task: addition, data: train_b, init: 13, trained: false}
  failed_rate: {task: addition, data: train_a, init: 4, learning_rate: 0.01}

# One pair of models per condition in each (seed, partition).
conditions:
  same_data_same_init: [twin_a, twin_b]
  same_data_different_init: [same_data_a, same_data_b]
  disjoint_data_same_init: [same_init_a, same_init_b]
  disjoint_data_different_init: [independent_a, independent_b]
  addition_vs_xor: [independent_a, xor_b]
  addition_vs_random_function: [independent_a, random_function_b]
  addition_vs_shuffled: [independent_a, shuffled_b]
  xor_vs_xor: [xor_a, xor_b]
  random_function_vs_random_function: [random_function_a, random_function_b]
  shuffled_vs_shuffled: [shuffled_a, shuffled_b]
  addition_vs_untrained: [independent_a, untrained_b]
  untrained_vs_untrained: [untrained_a, untrained_b]

definitions:
  Random function: >-
    Each output bit is a fair coin flip for each distinct input prefix up to its position, so a
    causal network can represent it. The two models of a cell share one function.
  Shuffled labels: >-
    The sums of the training examples are permuted among those examples, afresh for each model.
    Its correct answers on the test set are the true sums.
  Inclusion gate: >-
    100% exact training accuracy, and 95% exact test accuracy for addition and XOR. Random-function
    and shuffled models need the training accuracy alone, and untrained nulls are not gated. A pair
    is included if both of its models are. Every comparison is repeated on all runs.
  Overfit gate: >-
    A learning rate passes in a cell if independent_a's weights and data reach 100% exact training
    accuracy under it. The control is a Transformer at the GRU's rate.
  Causal strength: >-
    A column's mean absolute logit change over the probe rows. Columns at or below the threshold are
    dropped.
  Viability gate: A signature is viable at a threshold if it is finite and every site keeps a column.
  Paper's extractor: >-
    Kept columns are scaled to unit length. The output bit's one-hot and the model's own signed
    correct answer are then regressed out of every column.
  Row-scaled extractor: The same, after each row of the kept columns is scaled to unit length.
  Random subspace: >-
    The independent pair, with the second signature turned by a random rotation of its rows. Each
    output bit is rotated on its own, among the distinct input prefixes that the bit can see, and is
    then centred again. The rank and the causal mask's geometry are kept, and so is the spectrum,
    counting each prefix once. Which examples resemble each other is lost. The CKA is the mean over
    the rotations.
  Carry strata: >-
    The extractor is applied afresh to the rows of the test examples with no carry, one, two, and
    three or more.
  Causal core: >-
    In the residual stream after the middle block, take each output bit's gradient at each position
    on the model's training examples, and scale each (example, bit) to unit length. The core is the
    span of the fewest principal directions that hold 95% of their energy, and is shared by all
    positions. Keeping a subspace sets the rest of the stream to its training mean at that position,
    and removing it sets the subspace to that mean. The control is a uniformly random subspace of the
    same rank. Accuracy is exact-answer accuracy on the test set, with bit accuracy beside it.
  Ordered prediction: >-
    With different initialisations, it holds if the same-data mean is at least the disjoint-data
    mean, and the disjoint-data mean exceeds addition against XOR at p < 0.05.
  Architecture margin: >-
    Disjoint data and different initialisation, minus addition against XOR, in the cells where both
    architectures have both pairs.
  Inference: >-
    Pairs are formed within a (seed, partition) cell, and cells draw independent weights. The
    bootstrap redraws cells within their partition. Tests are two-sided and flip the signs of
    within-cell differences. Site tests are corrected by Holm's method.
