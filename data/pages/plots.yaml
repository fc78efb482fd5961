# The battery's figures. nbs/36_plots.ipynb says what each key means.
segments:
  title: Interchange by segment and component
  caption: A dot near 1 marks a part of the cache that is enough to carry the source's answer.
  kind: dots
  by: segment
  hue: component
  panels: [state]
layer_groups:
  title: Interchange by layer group
  caption: The carrier lies in the smallest group whose rate matches that of all layers.
  kind: dots
  by: layers
  hue: component
  panels: [when, state]
layer_blocks:
  title: Interchange in sliding blocks of layers
  caption: Each curve slides a block of one width, and peaks where the block covers the carrier.
  kind: curves
  by: first
  hue: width
windows:
  title: Interchange of the last k latent entries
  caption: A gradual rise means a trajectory; a jump marks one entry that matters, k from the end.
  kind: curves
  by: window
  hue: state
steps:
  title: Interchange at every step
  caption: A curve shows at which steps its object is enough; the last point is after the rollout.
  kind: curves
  by: step
  hue: state
stops:
  title: Interchange with equal and unequal stops
  caption: Similar rates for equal and unequal stops mean that aligning entries from the stop works.
  kind: dots
  by: object
  hue: stops
sources:
  title: Source controls
  caption: A control near the oracle shares what is carried; a tick near 1 means it is copied.
  kind: dots
  by: source
  hue: state
enlarged:
  title: Source controls with more candidates
  caption: A gap to the oracle that survives here is not an effect of a small candidate set.
  kind: dots
  by: source
  hue: state
greedy:
  title: Greedy decoding by source
  caption: A dot near 1 means that the counterfactual is written, not merely ranked first.
  kind: dots
  by: source
  hue: state
  label: counterfactual written (rate)
sampled:
  title: Sampled decoding by source
  caption: Rates close to those of greedy decoding mean that the transfer survives sampling.
  kind: dots
  by: source
  hue: state
  label: counterfactual written (rate)
corruption:
  title: Matched corruption
  caption: A region is needed if corrupting it pulls the rate well below the undamaged first row.
  kind: dots
  by: region
  hue: component
  label: recipient's answer wins (rate)
ablation:
  title: Zero and mean ablation
  caption: Ablation is harsher than corruption, so a fall seen only here may be mere fragility.
  kind: dots
  by: region
  hue: component
  panels: [damage]
  label: recipient's answer wins (rate)
field_corruption:
  title: Corruption by prompt field
  caption: A low rate marks a field whose entries are still needed at the last step.
  kind: dots
  by: region
  panels: [damage]
  label: recipient's answer wins (rate)
readout_stages:
  title: Zeroing just before the answer is read
  caption: A fall below the same stage's undamaged row means that the readout consults the region.
  kind: dots
  by: region
  hue: stage
  label: recipient's answer wins (rate)
fields:
  title: Interchange by prompt field
  caption: A field near 1 for the oracle, and not for a random source, carries the counterfactual.
  kind: dots
  by: region
  hue: source
time_scan:
  title: Each segment over time
  caption: Curves that cross show a carrier moving from one segment to another during the rollout.
  kind: curves
  by: step
  hue: segment
  panels: [state]
truncation:
  title: Answering after fewer latents
  caption: A high rate with no latents means that the answer was ready before the rollout.
  kind: curves
  by: latents
  hue: prompt
  label: own answer wins (rate)
heads:
  title: Heads, one at a time
  caption: The map only picks which heads to patch; the dots are exact, on the selection pairs.
  kind: heads
pareto:
  title: Ranked against random heads
  caption: The sooner the ranked curve leaves the random orders' mean, the fewer heads matter.
  kind: curves
  by: heads
  hue: choice
probes:
  title: Linear probes on cached values
  caption: A score near 1 means that the variable can be read there, not that the model reads it.
  kind: dots
  by: layers
  hue: variable
  label: held-out R²
  auxiliary: true
probe_directions:
  title: Pushing along a probe
  caption: A push that falls short of the interchange moves the probe's reading but not the answer.
  kind: dots
  by: variable
  hue: direction
  auxiliary: true
cross_template:
  title: One problem in two wordings
  caption: A gap above zero means that the values follow the problem and not its wording.
  kind: dots
  by: layers
  label: paired minus off-diagonal cosine
  auxiliary: true
difference_ranks:
  title: Source minus recipient K/V
  caption: A large, low-rank difference is easy to read, but may go unused.
  kind: dots
  by: segment
  panels: [quantity]
  label: mean over pairs
  auxiliary: true
attention:
  title: Attention at the readout
  caption: Mass shows where the answer's position looks, which need not be where the carrier is.
  kind: dots
  by: over
  hue: heads
  panels: [quantity]
  label: mean over pairs
  auxiliary: true
gradient_value:
  title: Gradient × value by head
  caption: Dark heads are those whose patched values the answer margin is most sensitive to.
  kind: heat
  label: '|gradient × value|'
  auxiliary: true
logit_lens:
  title: Logit lens on the latents
  caption: A peak means that the latent, read as a word, would name that variable.
  kind: curves
  by: step
  hue: variable
  label: among the top tokens (rate)
  auxiliary: true
