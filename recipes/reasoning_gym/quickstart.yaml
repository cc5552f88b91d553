# A few steps of a real model on one of Reasoning Gym's datasets, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: reasoning-gym
  options:
    dataset: gcd
    options: {max_value: 20}
    answer_tag: null  # so small a model does not write the tags
rollout: {tasks_per_step: 8, group_size: 8, max_turn_tokens: 32, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 32}
run: {steps: 5}
