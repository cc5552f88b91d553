# mini-swe-agent, unedited, writes one-line functions into a file. It needs `make mini-swe-agent`.
model:
  path: Qwen/Qwen3-0.6B
  template_options: {enable_thinking: false}  # a turn's 512 tokens leave no room for it
env:
  id: command
  timeout: 180
  options:
    command: [mini, "--task={prompt}", --model=openai/policy, --agent-class=default]
    variables:
      MSWEA_CONFIGURED: "true" # no questions at its first start
      MSWEA_COST_TRACKING: ignore_errors # the policy has no price
      MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT: "1" # the gateway's refusals are final
      LITELLM_LOCAL_MODEL_COST_MAP: "True" # no download of prices
    timeout: 120
    generate_tasks: true  # turn it off for task files of your own
    sandbox:
      folders: ["${oc.env:MINI_SWE_AGENT,.venv-mini}"]
agent: {id: tool_calling}
rollout: {tasks_per_step: 4, group_size: 8, max_turns: 8, max_turn_tokens: 512, max_context: 8192,
          concurrency: 8}  # each agent computes for some seconds as it starts
eval: {tasks: 16}
run: {steps: 20}
