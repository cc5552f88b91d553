# The first stage of `run.sh tiny`: imitate a teacher that often guesses.
extends: tiny.yaml
model:
  path: runs/search-tiny/random
sft: {skill: 0.7, batch_size: 32}
trainer: {lr: 4.0e-3}
run: {dir: runs/search-tiny/sft, steps: 1400, save_every: 200}
