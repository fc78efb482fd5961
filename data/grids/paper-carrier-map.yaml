# Table 44 and Figure 3: the segment split across scale and task, on 128 pairs each.
# The paper used its own checkpoints, which are not public. These are the published ones, so the
# design is the same but the numbers need not be. They are downloaded on first use.
# The paper trained its models further on these tasks, so expect some cells to fail the gate.
# The 8B model takes 16 GB for its weights alone: run one worker for each GPU.
notebook: carrier
parameters: {n: 128, dtype: bfloat16}
axes:
  model:
    - zen-E/CODI-llama3.2-1b-Instruct
    - internlm/SIM_COT-LLaMA3-CODI-1B
    - internlm/SIM_COT-LLaMA3-CODI-8B
  task:
    - balls+books+coins
    - three_hop
    - conditional
    - entity_lookup
    - relation_chain
    - finite_state
    - expression_tree
    - list_filter_sum
