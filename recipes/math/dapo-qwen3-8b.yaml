# The DAPO set-up for one node of 8 NPUs or GPUs.
extends: dapo-qwen3-32b.yaml
model:
  path: Qwen/Qwen3-8B
engine: {tensor_parallel: 2}
trainer:
  parallel: {fsdp: 8}
cluster: {address: null}
