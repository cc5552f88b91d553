model:
  path: start
  hub: huggingface
  revision: null
  chat_template: null
  template_options: {}
env:
  id: vowels.py:Vowels
  options: {}
  timeout: 60.0
  runs_in: loop
  workers: 16
  python: null
mix: {}
agent:
  id: chat
  options:
    system_prompt: system.jinja
judge: null
tasks:
  train: train.jsonl
  eval: eval.csv
  columns: {}
  drop_duplicates: false
rollout:
  tasks_per_step: 2
  group_size: 2
  max_turns: 2
  max_turn_tokens: 4
  max_context: null
  temperature: 1.0
  top_k: null
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  stop: []
  concurrency: 256
  max_refills: 3
  max_failed_share: 0.25
  max_staleness: 0
engine:
  kind: embedded
  cache_tokens: null
  max_logprob_gap: null
  python: null
  urls: []
  replicas: null
  tensor_parallel: 1
  expert_parallel: false
  memory_share: null
  flags: {}
  variables: {}
  seed_requests: null
  max_requests: 256
  timeout: 1800.0
  start_timeout: 1800.0
  sync: files
  sync_dir: null
  bucket_mb: 512.0
advantage:
  estimator: grpo
  normalize: null
  gamma: null
  gae_lambda: null
  step_weight: null
  weigh_by_turns: null
  group_baseline: null
  options: {}
  drop_flat_groups: false
  overlong_buffer: null
  overlong_factor: 1.0
loss:
  policy: ppo
  options: {}
  clip_low: null
  clip_high: null
  dual_clip: 3.0
  sequence: null
  aggregation: token_mean
  divisor: 1.0
  kl: 0.1
  kl_form: k3
  kl_in: loss
  entropy: 0.0
  engine_correction: null
  engine_low: 0.5
  engine_high: 2.0
  ratio_guard: null
trainer:
  lr: 0.01
  warmup: 0.0
  final_lr_ratio: 1.0
  schedule_steps: null
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  mini_batch_tasks: null
  passes: 1
  micro_batch_tokens: null
  share_prefixes: true
  activation_checkpointing: false
  precision: null
  compile: false
  critic_lr: null
  lora: null
  parallel:
    fsdp: 1
    replicas: 1
    context: 1
    tensor: 1
    expert: 1
  offload:
    parameters: false
    optimizer: false
    reference: false
  kernels:
    attention: true
    rms_norm: true
    rope: true
    swiglu: true
cluster:
  device: null
  address: null
  placement: null
sft:
  chats: null
  columns: {}
  skip_unusable: false
  ignore: []
  skill: null
  batch_size: 16
eval:
  tasks: 2
  samples: 1
  every: null
  temperature: null
  top_k: null
  top_p: null
  min_p: null
  repetition_penalty: null
  max_turn_tokens: null
  url: null
  api_key: null
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  fork_from: null
  accept: []
  save_every: 10
  keep_checkpoints: 2
  keep_episodes: null
  wandb: null
  swanlab: null
  project: agentrl
