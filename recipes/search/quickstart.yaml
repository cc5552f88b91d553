# A few steps of a real model on single look-ups, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: search
  options:
    levels: [1]
    people: 4
    turns: 2
    # This model seldom tries a tool without an example.
    prompt: |-
      To find out where Ada Berg lives, you would write:
      Action: search
      Action Input: {"app": "contacts", "query": "Ada Berg"}

      {{ question }} Write the action.
agent: {id: react}
rollout: {tasks_per_step: 2, group_size: 8, max_turn_tokens: 28}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 8}
run: {steps: 3}
