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
    penalty: 1.0
    reward: stepwise
    example_game: true  # without it this model does not find the format, and has nothing to learn from
rollout: {tasks_per_step: 5, group_size: 6, max_turn_tokens: 12, max_context: 512}
advantage: {estimator: per_step}
# A higher rate or a smaller bonus can lock the model into a line of play that repeats a guess.
loss: {entropy: 0.05}
trainer: {lr: 1.0e-5, micro_batch_tokens: 768, activation_checkpointing: true}
eval: {tasks: 96}
run: {steps: 8}
