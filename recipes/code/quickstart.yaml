# A few steps of a real model on one-line functions, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env: {id: code}
rollout: {tasks_per_step: 4, group_size: 8, max_turns: 1, max_turn_tokens: 96, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 32}
run: {steps: 5}
