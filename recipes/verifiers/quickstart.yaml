# An environment that the verifiers package ships, unchanged. It generates its own sums, and pays for
# the right one between <answer> tags. It needs `make verifiers`.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: verifiers
  runs_in: process
  python: ${oc.env:VERIFIERS_PYTHON,.venv-verifiers/bin/python}
  options:
    name: verifiers.envs.integrations.reasoninggym_env:ReasoningGymEnv
    args:
      gym: [{name: chain_sum, weight: 1, config: {max_terms: 2, max_digits: 1}}]
      num_train_examples: 256
      num_eval_examples: 16
      # Without examples, this model never finds the tags, and has nothing to learn from.
      system_prompt: |-
        Always reply in this form: <answer>12</answer>

        user
        State the final answer to the following arithmetic problem: 3 + 4 =
        assistant
        <answer>7</answer>

        user
        State the final answer to the following arithmetic problem: 9 - 1 =
        assistant
        <answer>8</answer>
rollout: {tasks_per_step: 4, group_size: 8, max_turn_tokens: 10, max_context: 256}
run: {steps: 8}
