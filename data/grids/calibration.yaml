# Planted against called: eleven kinds of carrier, three training seeds each.
notebook: calibration
parameters: {n: 256}
axes:
  recipe:
    - tiny-latent-tail
    - tiny-prompt-prefix
    - known-layer
    - known-heads
    - known-prompt
    - known-field
    - known-keys
    - known-variable-stop
    - known-hidden
    - known-split
    - known-incompetent
  seed: [0, 1, 2]
