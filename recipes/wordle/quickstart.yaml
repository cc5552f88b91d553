model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: wordle
  options:
    words: [apple, house, music, water, light, green]
    guesses: 3
    check_dictionary: true
    penalty: 0.3
    example_game: true
rollout: {tasks_per_step: 6, group_size: 6, max_turn_tokens: 12, max_context: 512}
trainer: {lr: 2.0e-5}
eval: {episodes: 96}
run: {steps: 10}
