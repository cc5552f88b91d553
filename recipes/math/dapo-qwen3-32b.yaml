# MindSpeed-RL's DAPO set-up, on 2 nodes of 16 NPUs that are joined in a Ray cluster.
model:
  path: Qwen/Qwen3-32B
env: {id: math}
tasks:
  train: ./data/dapo-math-17k.parquet
  drop_duplicates: true  # the official file holds each task 100 times
rollout: {tasks_per_step: 32, group_size: 8, max_turns: 1, max_turn_tokens: 2048, max_context: 4096,
          max_refills: 9}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  tensor_parallel: 8
advantage: {drop_flat_groups: true, overlong_buffer: 512, overlong_factor: 0.1}
loss: {clip_low: 0.2, clip_high: 0.28}
trainer:
  lr: 1.0e-6
  weight_decay: 0.1
  mini_batch_tasks: 8  # with one optimizer step, no ratio would reach a clip
  precision: bf16
  activation_checkpointing: true
  parallel: {fsdp: 32}
cluster:
  address: auto
  placement: {"trainer,engine": all}
run: {steps: 200}
