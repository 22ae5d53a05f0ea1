# @package _global_
# For 8 GPUs of 80 GB, and 315 GiB of host memory (120 without GRPO). `nemo-rl-lite plan` has the parts.
policy:
  model_name: Qwen/Qwen3.5-9B
  precision: bfloat16-mixed
  train_global_batch_size: 128
  max_total_sequence_length: 4096
  sequence_packing:
    train_mb_tokens: 16384
  optimizer:
    kwargs:
      lr: 1.0e-6
  dtensor_cfg:
    activation_checkpointing: true
cluster:
  num_nodes: 1
  gpus_per_node: 8
