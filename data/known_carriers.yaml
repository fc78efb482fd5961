# What was planted by each recipe in recipes/, as the fields of the verdict that should come out.
# A field that is not listed was not planted, and is not compared.
tiny-latent-tail: {segment: latent, needs_hidden: false, component: v, layers: [2]}
tiny-prompt-prefix: {segment: prompt, needs_hidden: false}
known-layer: {segment: latent, needs_hidden: false, layers: [1]}
known-heads: {segment: latent, needs_hidden: false, layers: [1], heads: [[1, 0], [1, 2]]}
known-prompt: {segment: prompt, needs_hidden: false}
known-field: {segment: prompt, needs_hidden: false, field: query}
known-keys: {segment: latent, needs_hidden: false, component: k}
known-variable-stop: {segment: latent, needs_hidden: false}
known-hidden: {segment: null, no_call_kind: hidden}
known-split: {segment: null, no_call_kind: diffuse}
known-incompetent: {segment: null, no_call_kind: incompetent}
