# When do latents get used? Task depth against objective, on two-layer models with six latents.
# The task is hops, since at depth 1 a held-out chain is an entry of a table that was never shown.
# Coconut has twice the updates, since it learns four stages before its last.
notebook: training
parameters:
  recipe: tiny-depth
  n: 128
  mechanism: true
axes:
  depth:
    "1": {tasks: ["hops[depth=1]"]}
    "2": {tasks: ["hops[depth=2]"]}
    "3": {tasks: ["hops[depth=3]"]}
    "4": {tasks: ["hops[depth=4]"]}
    "5": {tasks: ["hops[depth=5]"]}
  method:
    answer only: {objective: answer}
    CODI: {objective: codi}
    Coconut: {objective: coconut, updates: 1600, changes: {curriculum: 0.8, earlier_stages: 0.3}}
    SIM-CoT: {objective: simcot}
    pause: {objective: pause}
  seed: [0, 1, 2]
