# A few steps of a real model on Wordle, math and search at once, each as in its own quickstart.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
mix:
  wordle:
    weight: 2
    env:
      id: wordle
      options:
        words: [apple, house, music, water, light, green]
        guesses: 3
        check_dictionary: true
        penalty: 1.0
        reward: stepwise
        example_game: true
    advantage: {estimator: per_step}
  math:
    env:
      id: math
      options:
        prompt: '{{ problem }} Reply in one sentence that starts with "The answer is".'
  search:
    env:
      id: search
      options:
        levels: [1]
        people: 4
        turns: 2
        prompt: |-
          {{ question }}
          Repeat this text exactly:
          Action: search
          Action Input: {"app": "contacts"}
    agent: {id: react}
    rollout: {max_turn_tokens: 32}
rollout: {tasks_per_step: 4, group_size: 6, max_turn_tokens: 12, temperature: 0.7}
trainer: {micro_batch_tokens: 768}
eval: {tasks: 16}
run: {steps: 3}
