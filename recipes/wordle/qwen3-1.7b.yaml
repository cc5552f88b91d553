# The Ascend course's set-up, on 2 NPUs or GPUs. The course starts from a Qwen3-1.7B that was
# fine-tuned on Wordle games: name yours in model.path, or make one with `agentrl sft`.
# For the course's own tasks, set tasks.train and tasks.eval to its Parquet files.
model:
  path: Qwen/Qwen3-1.7B
env:
  id: wordle
  options: {words: 156}
rollout: {tasks_per_step: 64, group_size: 8, max_turns: 6, max_turn_tokens: 512, max_context: 5120,
          concurrency: 512}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  tensor_parallel: 2
loss: {kl: 0.001, entropy: 0.002}
trainer:
  lr: 1.0e-6
  warmup: 0.03
  final_lr_ratio: 0.1
  mini_batch_tasks: 16
  precision: bf16
  activation_checkpointing: true
  parallel: {fsdp: 2}
  offload: {optimizer: true, reference: true}
cluster:
  placement: {"trainer,engine": all}
eval: {tasks: 20, every: 10}
run: {steps: 155}
