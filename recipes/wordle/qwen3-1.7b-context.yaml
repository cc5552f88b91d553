# The same, with the two ranks sharing each micro-batch's tokens: half the activations on each.
extends: qwen3-1.7b.yaml
trainer:
  parallel: {fsdp: 1, context: 2}
