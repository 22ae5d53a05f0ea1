output_dir: /tmp/stored/run
policy:
  model_name: model
  precision: float32
  grad_reduce_dtype: float32
  compile: false
  deterministic: false
  train_global_batch_size: null
  train_micro_batch_size: null
  max_total_sequence_length: 2048
  max_grad_norm: 1.0
  sequence_packing:
    train_mb_tokens: 2048
  tokenizer:
    name: null
    chat_template: null
    chat_template_kwargs: {}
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
    lora_cfg:
      enabled: false
      dim: 8
      alpha: 32
      target_modules: null
  fp8_cfg:
    enabled: true
    amax_history_len: 16
    tp_only_amax_red: true
  generation:
    backend: transformers
    temperature: 1.0
    top_p: 1.0
    top_k: null
    max_new_tokens: 8
    stop_strings: null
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
      cpu_kv_cache_mib: 2048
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
cluster:
  launcher: ray
  address: null
  num_nodes: 1
  gpus_per_node: 0
  cpu_workers_per_node: 2
  max_restarts: 3
  worker_timeout_seconds: 3600.0
  node_wait_seconds: 900.0
grpo:
  seed: 42
  max_num_steps: 2
  max_num_epochs: 1
  val_period: 10
  val_at_start: true
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  updates_per_rollout: 1
  normalize_rewards: true
  use_leave_one_out_baseline: true
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  overlong_filtering: false
  rewards:
  - rewards.py:vowels
  reward_weights: null
  reward_timeout_seconds: 30.0
  format_pattern: \s*<think>.+?</think>\s*<answer>.+?</answer>\s*
  environment: null
  max_rollout_turns: 1
  num_logged_samples: 1
  logprob_error_threshold: null
  async_grpo:
    enabled: true
loss_fn:
  reference_policy_kl_penalty: 0.01
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  token_level_loss: true
  fixed_length_normalizer: null
  sequence_level_importance_ratios: false
  use_importance_sampling_correction: null
  truncated_importance_sampling_ratio: 2.0
