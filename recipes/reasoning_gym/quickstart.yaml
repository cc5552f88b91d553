# A few steps of a real model on one of Reasoning Gym's datasets, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: reasoning-gym
  options:
    dataset: decimal_chain_sum
    options: {max_terms: 2, max_digits: 1, min_decimal_places: 0, max_decimal_places: 0}
    prompt: '{{ question }}'
agent:
  options:
    # So small a model writes the tags only after it has seen them used.
    system_prompt: |-
      Always reply in this form: <answer>12</answer>

      user
      State the final answer to the following arithmetic problem: 2 + 3 =
      assistant
      <answer>5</answer>

      user
      State the final answer to the following arithmetic problem: 8 - 2 =
      assistant
      <answer>6</answer>
rollout: {tasks_per_step: 4, group_size: 8, max_turn_tokens: 12}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 32}
run: {steps: 5}
