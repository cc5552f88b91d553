# A very small model learns to read a matrix in a spiral. It starts from `reasoning_gym/tiny-sft`.
model:
  path: runs/reasoning-gym-tiny/sft/model
env:
  id: reasoning-gym
  options:
    dataset: spiral_matrix
    options: {min_n: 2, max_n: 2}
    answer_tag: null
    prompt: '{{ question.splitlines()[-2:] | join(" / ") }}'  # it could not read the rules
rollout: {tasks_per_step: 8, group_size: 8, max_turn_tokens: 12}
trainer: {lr: 4.0e-4, warmup: 0.05, final_lr_ratio: 0.1, micro_batch_tokens: 3096}
eval: {tasks: 200}
run: {dir: runs/reasoning-gym-tiny/rl, steps: 60, save_every: 60}
