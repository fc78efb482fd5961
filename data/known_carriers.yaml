# What each recipe in recipes/ plants, as the fields of the verdict that should come out. A field
# that is not listed was not planted, and is not compared. `tests` says how the model is examined:
#   plain   on its own tasks, under the paper's gate
#   solved  on its own tasks, keeping the pairs that it solves
#   few     as solved, but for a quarter as many pairs, since the search for them will run to its end
#   wide    as solved, but with numbers up to 30 where it was taught numbers up to 21
#   guess   as solved, but asked for labels that it was never taught; there must be no call
tiny-latent-tail: {segment: latent, needs_hidden: false, component: v, layers: [2], tests: [plain, wide]}
tiny-prompt-prefix: {segment: prompt, needs_hidden: false, tests: [plain, wide]}
tiny-sum: {segment: latent, needs_hidden: false, component: v, layers: [2], context_bound: true, tests: [plain]}
known-layer: {segment: latent, needs_hidden: false, layers: [1], tests: [plain]}
known-heads: {segment: latent, needs_hidden: false, layers: [1], heads: [[1, 0], [1, 2]], tests: [plain]}
known-prompt: {segment: prompt, needs_hidden: false, tests: [plain]}
known-field: {segment: prompt, needs_hidden: false, field: query, tests: [plain]}
known-keys: {segment: latent, needs_hidden: false, component: k, tests: [plain]}
known-variable-stop: {segment: latent, needs_hidden: false, tests: [plain]}
known-hidden: {segment: null, no_call_kind: hidden, tests: [plain]}
known-split: {segment: null, no_call_kind: diffuse, tests: [plain, wide]}
known-incompetent: {segment: null, no_call_kind: incompetent, tests: [plain]}
known-short-layer: {segment: latent, needs_hidden: false, layers: [1], tests: [solved]}
known-short-prompt: {segment: prompt, needs_hidden: false, tests: [solved]}
known-two-layer: {segment: latent, needs_hidden: false, layers: [1], tests: [plain, wide, guess]}
known-two-prompt: {segment: prompt, needs_hidden: false, tests: [plain, wide, guess]}
known-chance: {segment: null, no_call_kind: incompetent, tests: [few]}
