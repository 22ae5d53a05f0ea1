output_dir: /tmp/stored/run
policy:
  model_name: model
  revision: null
  precision: float32
  grad_reduce_dtype: float32
  compile: false
  deterministic: false
  train_global_batch_size: 4
  train_micro_batch_size: null
  max_total_sequence_length: 2048
  max_grad_norm: 1.0
  sequence_packing:
    train_mb_tokens: 2048
  tokenizer:
    name: null
    revision: null
    chat_template: null
    chat_template_kwargs: {}
    response_template: null
    add_tokens: []
  optimizer:
    kwargs:
      lr: 0.001
      weight_decay: 0.0
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
  scheduler:
    name: constant
    warmup_steps: 0
  dtensor_cfg:
    tensor_parallel_size: 1
    context_parallel_size: 1
    cpu_offload: false
    activation_checkpointing: false
    recomputed_layers: null
    lora_cfg:
      enabled: false
      dim: 8
      alpha: 32
      target_modules: null
  fp8_cfg:
    enabled: true
    amax_history_len: 16
    tp_only_amax_red: false
  generation:
    backend: transformers
    exact: auto
    temperature: 1.0
    top_p: 1.0
    top_k: null
    max_new_tokens: 8
    stop_strings:
    - a
    - 'e'
    - i
    - o
    - u
    - s
    - t
    stop_token_ids: null
    cpu_replicas: 1
    refit_bucket_mib: 64.0
    colocated:
      enabled: true
      resources:
        num_nodes: null
        gpus_per_node: null
    vllm_cfg:
      precision: null
      tensor_parallel_size: 1
      gpu_memory_utilization: 0.5
      enable_prefix_caching: true
      enforce_eager: null
      cpu_kv_cache_mib: 2048
    vllm_kwargs: {}
data:
  train:
    data_path: prompts.jsonl
    dataset_name: null
    subset: null
    split: null
  validation:
    data_path: null
    dataset_name: null
    subset: null
    split: null
  validation_fraction: 0.0
  columns: {}
  encoding: null
  system_prompt: null
  special_tokens: auto
  shuffle: true
  on_bad_row: error
  on_long_row: drop
  num_workers: null
  cache_dir: null
checkpointing:
  enabled: true
  checkpoint_dir: null
  save_period: 50
  keep_top_k: 2
  metric_name: null
  higher_is_better: null
logger:
  wandb_enabled: false
  wandb:
    project: nemo-rl-lite
    name: null
    mode: null
  tensorboard_enabled: false
  verbose: false
  profile_step: null
cluster:
  launcher: local
  address: null
  num_nodes: 1
  gpus_per_node: 0
  cpu_workers_per_node: 1
  max_restarts: 3
  worker_timeout_seconds: 3600.0
  node_wait_seconds: 900.0
grpo:
  seed: 42
  max_num_steps: 2
  max_num_epochs: 1
  val_period: 10
  val_at_start: true
  loss: null
  rewards:
  - rewards.py:vowels
  reward_weights: null
  reward_timeout_seconds: 30.0
  reward_workers: 0
  reward_retries: 0
  on_reward_error: stop
  judge:
    base_url: null
    model: null
    prompt: 'Here is a conversation:


      {prompt}


      And the assistant''s reply:


      {completion}


      Rate the reply from 0 (useless or wrong) to 1 (helpful and right). End with
      a line of the form `Score: NUMBER`.'
    api_key_variable: OPENAI_API_KEY
    max_retries: 8
  format_pattern: \s*<think>\s*+((?!</?think>)(?!</?answer>).)+</think>\s*<answer>\s*+((?!</?think>)(?!</?answer>).)+</answer>\s*
  environment: rewards.py:again
  tools: []
  agent: null
  agent_host: '127.0.0.1'
  max_concurrent_agents: 256
  max_rollout_turns: 2
  num_val_generations_per_prompt: 1
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  updates_per_rollout: 1
  normalize_rewards: true
  use_leave_one_out_baseline: true
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  overlong_filtering: false
  num_logged_samples: 1
  logprob_error_threshold: null
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 1
    in_flight_weight_updates: false
loss_fn:
  reference_policy_kl_penalty: 0.01
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  token_level_loss: true
  fixed_length_normalizer: null
  sequence_level_importance_ratios: false
  use_importance_sampling_correction: null
  truncated_importance_sampling_ratio: 2.0
