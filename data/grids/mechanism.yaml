# Usage and trace against a known truth: thirteen kinds of wired model, three seeds each.
notebook: wired
parameters: {kinds: null, n: 256}
axes:
  seed: [0, 1, 2]
