# The first stage of `run.sh tiny`: imitate a teacher that heeds the feedback only now and then.
extends: tiny.yaml
model:
  path: runs/wordle-tiny/random
sft: {skill: 0.4, batch_size: 48}
trainer: {lr: 4.0e-3}
run: {dir: runs/wordle-tiny/sft, steps: 800, save_every: 200}
