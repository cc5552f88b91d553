# A very small model that moves at random learns Nim by self-play. `run.sh tiny` runs every stage.
model:
  path: runs/nim-tiny/sft/model
env:
  id: nim
  options: {stones: 12, rules: false}
  eval_opponent: {skill: 0.0}  # it makes any legal move
rollout:
  tasks_per_step: 8
  group_size: 8
  max_turn_tokens: 2
  stop: ["1", "2", "3"]  # so that a move costs one token, with none to end it
trainer: {lr: 1.0e-3, micro_batch_tokens: 4096}
eval: {tasks: 256}
run: {dir: runs/nim-tiny/rl, steps: 80, save_every: 100}
