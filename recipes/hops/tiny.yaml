# A very small model learns which link to follow. `run.sh tiny` runs every stage.
model:
  path: runs/hops-tiny/sft/model
env:
  id: hops
  options: {calls: 8, rules: false}
rollout: {tasks_per_step: 4, group_size: 8, max_turn_tokens: 8}
trainer: {lr: 1.0e-3, micro_batch_tokens: 4096}
eval: {tasks: 128}
run: {dir: runs/hops-tiny/rl, steps: 60, save_every: 60}
