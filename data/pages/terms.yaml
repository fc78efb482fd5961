# The words that label figures and tables, by kind of result. Under each exhibit, a report lists those that it uses.
grid:
  cell: One run of the grid's notebook, for one value of each thing that was varied.
  call: What a question found, in a few words.
  no call: The test did not single out one part of the cache. The words after it say which check failed.
  borderline: More pairs could change this call.
  planted: Trained or built so that a chosen part of the cache carries the answer. Finding it checks the test, and says nothing of other models.
  competence: The share of problems that the model answers rightly when it is left alone.
  gate: The model's accuracy when it is left alone, which must be high enough for a call.
  necessity: Whether corrupting the called part loses the model's own answer.
verdict:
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
  matched problem: The oracle, which differs from the problem that is run in a value or two, and so in its answer.
  all inputs changed: As a source, a problem with other values for all that the prompt shows.
  random: As a source, an unrelated problem.
  same answer: As a source, another problem whose answer is the matched problem's.
  same intermediate: As a source, another problem with the matched problem's intermediate value.
  partly matched: As a source, a problem that shares only some of the matched problem's values.
  reworded: As a source, the same problem in other words.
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
usage: &mechanism
  latent: One step of reasoning that the model takes as a vector, and not as a word. They count from 1.
  rollout: The run of latent steps between the prompt and the answer.
  h: The vector that is fed back as a latent step's input. h3 is the third.
  entry: The keys and values that a latent step leaves in the cache.
  cut: One h together with all earlier entries.
  site: A place in the rollout that can be replaced, such as one h or one entry.
  donor: The other problem, from which a replacement is taken.
  greedy: Decoded by taking the likeliest token each time.
  blind guess: The best accuracy that can be had without reading the question.
  floor: The rate that a site must reach to be named.
  probe: A linear map, fitted on other problems, that reads a value from a vector.
  logit lens: Reading a vector as if it were about to be decoded into a token.
  field: A named stretch of the prompt, such as one of its numbers.
trace: *mechanism
routes:
  input: Something that the prompt shows, such as one of its numbers.
  latent: One step of reasoning that the model takes as a vector, and not as a word. They count from 1.
  h: The vector that is fed back as a latent step's input.
  pair: Two problems that differ in one input, and that the model both solves.
  mixed run: A run in which some routes come from one problem of a pair, and the rest from the other.
  latents: As a route, the entries and the fed-back vectors together, where neither is enough alone.
  split: No route is enough, and the prompt and the latents each have over a tenth of the effect.
  distance: How many steps of the solution lie between an input and the answer.
  blind guess: The best accuracy that can be had without reading the question.
