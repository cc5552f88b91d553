# The DAPO set-up on 12 nodes of 16 NPUs: eight train, and four hold two servers of two nodes each.
extends: dapo-qwen3-30b-a3b.yaml
model:
  path: Qwen/Qwen3-235B-A22B
rollout: {tasks_per_step: 128}
engine:
  tensor_parallel: 32
  memory_share: 0.8  # in a sync, vLLM holds a whole layer's experts outside its share
  max_requests: 1024  # a step plays over 2,000 episodes on the two servers
  flags: {max_num_seqs: 1024}
trainer:
  mini_batch_tasks: 32  # two episodes for each rank
  parallel: {fsdp: 128, expert: 16}
cluster:
  placement: {trainer: 0-127, engine: 128-191}
