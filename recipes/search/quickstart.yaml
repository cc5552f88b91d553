# A few steps of a real model on single look-ups, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: search
  options:
    levels: [1]
    people: 4
    turns: 2
    # This model is far too small to search, and does not call a tool unless shown how.
    prompt: |-
      {{ question }}
      Repeat this text exactly:
      Action: search
      Action Input: {"app": "contacts"}
agent: {id: react}
rollout: {tasks_per_step: 2, group_size: 12, max_turn_tokens: 32, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 16}
run: {steps: 3}
