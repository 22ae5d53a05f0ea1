# @package _global_
# For 16 GPUs of 80 GB, and 505 GiB of host memory on the first node (190 without GRPO). `nemo-rl-lite plan` has the parts.
policy:
  model_name: Qwen/Qwen3-30B-A3B
  precision: bfloat16-mixed
  train_global_batch_size: 256
  max_total_sequence_length: 4096
  sequence_packing:
    train_mb_tokens: 16384
  optimizer:
    kwargs:
      lr: 1.0e-6
  dtensor_cfg:
    activation_checkpointing: true
    expert_parallel_size: 8
cluster:
  num_nodes: 2
  gpus_per_node: 8
