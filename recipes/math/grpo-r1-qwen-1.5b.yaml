# RLinf's GRPO set-up, on one device. For more, raise trainer.parallel.fsdp: the engine follows.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
env: {id: math}
tasks: {train: ./data/math-train.parquet}
rollout: {tasks_per_step: 64, group_size: 2, max_turns: 1, max_turn_tokens: 2048, max_context: 2048}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  memory_share: 0.55
loss: {clip_low: 0.2, clip_high: 0.2, dual_clip: null, ratio_guard: 5}
trainer: {lr: 2.0e-6, mini_batch_tasks: 16, precision: bf16, activation_checkpointing: true}
cluster:
  placement: {"trainer,engine": all}
run: {steps: 200}
