# DAPO with Python as a tool, for one node of 8 NPUs or GPUs.
extends: dapo-qwen3-8b.yaml
env: {id: math-python}
agent: {id: tool_calling}
rollout: {max_turns: 4, max_context: 12288}
