# Does a trained looped model take one hop a loop? Two blocks, looped four times, with and without
# a head that teaches hop k after loop k. The third method has no such head either: it sees only
# answers, to one hop at first and to one more in each stage.
notebook: loops
parameters: {recipe: tiny-loop, most_loops: 7, depths: [2, 3, 4, 5, 6], n: 128}
axes:
  method:
    steps taught:
      changes: {updates: 800, evaluate_every: 400}
    answers only:
      changes: {updates: 800, evaluate_every: 400, step_weight: 0, teach_last_step: false}
    answers by depth:
      changes: {decay: 0.2, evaluate_every: 300, step_weight: 0, teach_last_step: false}
      stages:
        - {updates: 400, tasks: {"hops[depth=1]": 9, "hops[depth=2]": 1}}
        - {updates: 550, tasks: {"hops[depth=1]": 1, "hops[depth=2]": 3}}
        - {updates: 450, tasks: {"hops[depth=1]": 1, "hops[depth=2]": 1, "hops[depth=3]": 3}}
        - updates: 700
          tasks: {"hops[depth=1]": 1, "hops[depth=2]": 1, "hops[depth=3]": 2, "hops[depth=4]": 5}
  seed: [0, 1, 2]
