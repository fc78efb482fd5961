# Usage and trace against a known truth: thirteen kinds of wired model and two of trained, three seeds each.
notebook: wired
parameters: {kinds: null, trained: true, n: 256}
axes:
  seed: [0, 1, 2]
