# The first stage: imitate a teacher that gives another question's answer 40% of the time.
extends: tiny.yaml
model:
  path: runs/reasoning-gym-tiny/random
sft: {skill: 0.6, batch_size: 16}
trainer: {lr: 4.0e-3}
eval: {tasks: 0}
run: {dir: runs/reasoning-gym-tiny/sft, steps: 250, save_every: 250}
