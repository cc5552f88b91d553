# A very small model learns to trust its calculator. `run.sh tiny` runs every stage.
model:
  path: runs/math-tiny/sft/model
env:
  id: math
  options: {level: 1, use_calculator: true}
agent: {id: react}
rollout: {tasks_per_step: 8, group_size: 8, max_turns: 3, max_turn_tokens: 32}
trainer: {lr: 2.0e-4, warmup: 0.05, final_lr_ratio: 0.1, micro_batch_tokens: 4096}
eval: {tasks: 256}
run: {dir: runs/math-tiny/rl, steps: 100, save_every: 50}
