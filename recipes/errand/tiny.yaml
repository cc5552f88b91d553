# A very small model that walks at random learns the way. `run.sh tiny` runs every stage.
model:
  path: runs/errand-tiny/sft/model
env:
  id: errand
  options: {turns: 32, rules: false}
rollout:
  tasks_per_step: 4
  group_size: 8
  max_turns: 48
  max_turn_tokens: 2
  stop: [north, south, west, east]  # so that a move costs one token, with none to end it
trainer: {lr: 1.0e-3, micro_batch_tokens: 4096}
eval: {tasks: 128}
run: {dir: runs/errand-tiny/rl, steps: 30, save_every: 50}
