# AgentSDK's set-up for GAIA2's search split, on 8 NPUs or GPUs. It needs `make are`, the scenarios,
# their files in $DEMO_FS_PATH, and a judge model behind an OpenAI-compatible endpoint.
model:
  path: Qwen/Qwen3-4B
env:
  id: gaia2
  runs_in: process
  python: ${oc.env:ARE_PYTHON,.venv-are/bin/python}
  workers: 64
  timeout: 300
  options:
    judge_url: ${oc.env:JUDGE_URL,'http://127.0.0.1:8000/v1'}
    judge_model: ${oc.env:JUDGE_MODEL,judge}
    turns: ${rollout.max_turns}
agent: {id: tool_calling}
tasks: {train: ./data/gaia2/search.jsonl}
rollout: {tasks_per_step: 8, group_size: 8, max_turns: 40, max_turn_tokens: 2048, max_context: 40960,
          temperature: 0.8}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  tensor_parallel: 8
  memory_share: 0.4
loss: {kl: 0.001, entropy: 0.001}
trainer:
  lr: 1.0e-6
  precision: bf16
  activation_checkpointing: true
  parallel: {fsdp: 2, context: 4}
  offload: {reference: true}
cluster:
  placement: {"trainer,engine": all}
eval: {tasks: 16, top_k: 40, top_p: 0.9}
run: {steps: 160}
