# A few steps of a real model on two-digit sums, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: math
  options:
    prompt: '{{ problem }} Reply in one sentence that starts with "The answer is".'
rollout: {tasks_per_step: 4, group_size: 6, max_turn_tokens: 12, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 24}
run: {steps: 3}
