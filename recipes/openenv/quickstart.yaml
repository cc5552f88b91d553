# A few steps of a real model on the echo environment that `openenv init` writes.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: openenv
  options: {url: 'http://127.0.0.1:8000'}
# That server takes one session at a time, pays for up to ten characters, and ends no episode.
rollout: {tasks_per_step: 2, group_size: 8, concurrency: 1, max_turns: 2, max_turn_tokens: 2}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 16}
run: {steps: 5}
