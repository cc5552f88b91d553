# The course's set-up on Qwen3.5, on 2 NPUs or GPUs.
extends: qwen3-1.7b.yaml
model:
  path: Qwen/Qwen3.5-2B
  template_options: {enable_thinking: false}  # a turn's 512 tokens leave no room for it
