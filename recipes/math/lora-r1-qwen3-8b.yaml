# EasyR1's LoRA set-up, on 2 GPUs or NPUs. For its reward file, set env.options.reward_function.
model:
  path: deepseek-ai/DeepSeek-R1-0528-Qwen3-8B
env: {id: math}
tasks: {train: ./data/math-train.parquet}
rollout: {tasks_per_step: 16, group_size: 4, max_turns: 1, max_turn_tokens: 3072, max_context: 8192,
          temperature: 0.6}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  tensor_parallel: 2
loss: {kl: 0.01}
trainer:
  lr: 5.0e-6
  precision: bf16
  activation_checkpointing: true
  lora: {rank: 32, alpha: 64}
  parallel: {fsdp: 2}
cluster:
  placement: {"trainer,engine": all}
eval: {top_p: 0.9}
run: {steps: 200, keep_checkpoints: 3}
