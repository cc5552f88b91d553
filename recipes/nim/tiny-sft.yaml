# The first stage of `run.sh tiny`: imitate a teacher that makes any legal move.
extends: tiny.yaml
model:
  path: runs/nim-tiny/random
sft: {skill: 0.0, batch_size: 16}
trainer: {lr: 4.0e-3}
run: {dir: runs/nim-tiny/sft, steps: 100, save_every: 200}
