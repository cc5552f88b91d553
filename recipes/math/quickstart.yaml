# A few steps of a real model on two-digit sums, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: math
  options:
    prompt: '{{ problem }} Reply in one sentence that starts with "The answer is".'
rollout: {tasks_per_step: 8, group_size: 8, max_turn_tokens: 12, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 64}
run: {steps: 5}
