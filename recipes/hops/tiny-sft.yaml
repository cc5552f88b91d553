# The first stage of `run.sh tiny`: imitate a teacher that takes the wrong link nearly half the time.
extends: tiny.yaml
model:
  path: runs/hops-tiny/random
sft: {skill: 0.35, batch_size: 16}
trainer: {lr: 4.0e-3, final_lr_ratio: 0.2}
run: {dir: runs/hops-tiny/sft, steps: 400, save_every: 200}
