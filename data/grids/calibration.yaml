# Planted against called: seventeen kinds of model, three training seeds each.
notebook: calibration
parameters: {n: 128}
axes:
  recipe:
    - tiny-latent-tail
    - tiny-prompt-prefix
    - tiny-sum
    - known-layer
    - known-heads
    - known-prompt
    - known-field
    - known-keys
    - known-variable-stop
    - known-hidden
    - known-split
    - known-incompetent
    - known-short-layer
    - known-short-prompt
    - known-two-layer
    - known-two-prompt
    - known-chance
  seed: [0, 1, 2]
