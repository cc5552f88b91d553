# The DAPO set-up on Qwen3.5, for one node of 8 NPUs or GPUs.
extends: dapo-qwen3-8b.yaml
model:
  path: Qwen/Qwen3.5-9B
  template_options: {enable_thinking: false}  # a reply's 2,048 tokens leave no room for it
