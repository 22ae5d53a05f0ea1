# @package _global_
# For one GPU of 80 GB, and 55 GiB of host memory (25 without GRPO). `nemo-rl-lite plan` has the parts.
policy:
  model_name: allenai/OLMo-2-0425-1B-Instruct
  precision: bfloat16-mixed
  train_global_batch_size: 32
  max_total_sequence_length: 4096
  sequence_packing:
    train_mb_tokens: 8192
  optimizer:
    kwargs:
      lr: 2.0e-6
cluster:
  num_nodes: 1
  gpus_per_node: 1
