# The first stage of `run.sh tiny`: imitate a teacher that miscopies half of its results.
extends: tiny.yaml
model:
  path: runs/math-tiny/random
sft: {skill: 0.5, batch_size: 32}
trainer: {lr: 4.0e-3}
run: {dir: runs/math-tiny/sft, steps: 800, save_every: 200}
