# Two tiny models for each task family, with nothing planted, and three held-out rules.
# The families that read a table train for longer.
# The ranges under `outside` stay below 100, which is where these models' vocabularies end.
notebook: repair
parameters: {recipe: tiny-family}
axes:
  family:
    three_hop: {task: three_hop, outside: ["three_hop[P=22..40]"]}
    conditional: {task: conditional, outside: ["conditional[B=22..40]"]}
    entity_lookup: {task: entity_lookup, updates: 3600, outside: ["entity_lookup[count_1=40..70,count_2=40..70,count_3=40..70,count_4=40..70]"]}
    relation_chain: {task: "relation_chain[rendering=brief]", updates: 2400, outside: ["relation_chain[rendering=brief,prefix=true]"]}
    graph_path: {task: graph_path, updates: 2400, outside: ["graph_path[prefix=true]"]}
    finite_state: {task: finite_state, updates: 3600, outside: ["finite_state[prefix=true]"]}
    fixed_rule: {task: fixed_rule, outside: ["fixed_rule[prefix=true]"]}
    expression_tree: {task: expression_tree, outside: ["expression_tree[a=22..28]"]}
    list_filter_sum: {task: list_filter_sum, outside: ["list_filter_sum[item_1=16..30]"]}
    fixed_rule, sequences held out: {task: "fixed_rule[holdout=sequence_2]", updates: 600}
    fixed_rule, one bigram held out: {task: "fixed_rule[holdout=bigram_up_down]", updates: 600}
    fixed_rule, one class held out: {task: "fixed_rule[holdout=net_zero]", updates: 600}
  seed: [0, 1]
