# Routes against a known truth, at the default settings: twelve kinds of wired model and seven of
# trained, three seeds each.
notebook: known_routes
axes:
  kind:
    - relay
    - shifted
    - pauses
    - tree
    - copier
    - waits
    - mixed
    - weak
    - two options
    - chance
    - two ways
    - variable stop
    - trained, direct, often wrong
    - trained, direct, two options
    - trained, latents, often wrong
    - trained, entries, two options
    - trained, feedback
    - trained, two routes
    - trained, chance
  seed: [0, 1, 2]
