# @package _global_
# For one GPU of 80 GB, and 70 GiB of host memory (15 without GRPO). `nemo-rl-lite plan` has the parts.
policy:
  model_name: Qwen/Qwen3-8B
  train_global_batch_size: 32
  max_total_sequence_length: 4096
  sequence_packing:
    train_mb_tokens: 8192
  optimizer:
    kwargs:
      lr: 2.0e-5
  dtensor_cfg:
    activation_checkpointing: true
    lora_cfg:
      enabled: true
      dim: 16
  precision: bfloat16 # halves the frozen weights
cluster:
  num_nodes: 1
  gpus_per_node: 1
