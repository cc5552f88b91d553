# The DAPO set-up for a mixture of experts, on 2 nodes of 16 NPUs: one trains and one samples.
# They do not share devices, because vLLM-Ascend transposes the experts as it wakes from sleep.
extends: dapo-qwen3-32b.yaml
model:
  path: Qwen/Qwen3-30B-A3B
rollout: {max_staleness: 1}
engine: {tensor_parallel: 4, expert_parallel: true}
trainer:
  parallel: {fsdp: 16, expert: 8}
cluster:
  placement: {"trainer,engine": null, trainer: 0-15, engine: 16-31}
