# A real model learns Wordle's rules in a few minutes on a laptop: one tag, a listed word, no repeat.
# With 6 words and 3 guesses, a player that ignores the feedback wins 0.50 at most.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: wordle
  options:
    words: [apple, house, music, water, light, green]
    guesses: 3
    check_dictionary: true
    penalty: 0.5
    example_game: true  # without it this model does not find the format, and has nothing to learn from
rollout: {tasks_per_step: 8, group_size: 4, max_turn_tokens: 12, max_context: 512}
loss: {entropy: 0.03}  # keeps it from settling on one line of play that repeats a guess
trainer: {lr: 1.5e-5, micro_batch_tokens: 700}
eval: {episodes: 96}
run: {steps: 8}
