# A very small model learns to look a contact up rather than guess. `run.sh tiny` runs every stage.
model:
  path: runs/search-tiny/sft/model
env:
  id: search
  options: {kinds: [city, job, age], people: 4, turns: 3}
agent: {id: react}
rollout: {tasks_per_step: 8, group_size: 8, max_turn_tokens: 32}
trainer: {lr: 2.0e-4, warmup: 0.05, final_lr_ratio: 0.1, micro_batch_tokens: 4096}
eval: {tasks: 256}
run: {dir: runs/search-tiny/rl, steps: 150, save_every: 50}
