# AIME 2024 as avg@16, sampled as MindSpeed-RL scores its DAPO runs. For a trained model:
#   agentrl eval math/aime model.path=RUN/model
model:
  path: Qwen/Qwen3-32B
env: {id: math}
tasks: {eval: ./data/aime2024.jsonl}
rollout: {max_turns: 1, max_turn_tokens: 20480, max_context: 22528, temperature: 0.5, top_k: 10,
          top_p: 0.95}
engine:
  kind: vllm
  python: ${oc.env:VLLM_PYTHON,.venv-vllm/bin/python}
  tensor_parallel: 8
  timeout: 7200
trainer: {precision: bf16}
eval: {samples: 16, repetition_penalty: 1.03}
