# A few steps of a real model on one of TextArena's games, to see the parts work together.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: textarena
  options: {game: GuessTheNumber-v0}
agent:
  options: {system_prompt: 'Reply with your move alone, in square brackets.'}
rollout: {tasks_per_step: 2, group_size: 4, max_turns: 24, max_turn_tokens: 8}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 8}
run: {steps: 3}
