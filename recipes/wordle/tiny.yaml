# A model of 150,000 parameters learns to read the feedback. `run.sh tiny` runs every stage.
# With 12 words and 3 guesses, a player that ignores the feedback wins 0.25 at most.
model:
  path: runs/wordle-tiny/sft/model
env:
  id: wordle
  options: {words: 12, guesses: 3, format: bare, prompt: Wordle, check_dictionary: true, penalty: 0.3}
rollout: {tasks_per_step: 16, group_size: 8, max_turn_tokens: 6, max_context: 128}
trainer: {lr: 5.0e-4, warmup: 0.05, final_lr_ratio: 0.1, micro_batch_tokens: 4096}
eval: {tasks: 512}
run: {dir: runs/wordle-tiny/rl, steps: 250, save_every: 50}
