# @package _global_
# For 32 GPUs of 80 GB, and 145 GiB of host memory on the first node. `nemo-rl-lite plan` has the parts.
policy:
  model_name: Qwen/Qwen3-32B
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
    tensor_parallel_size: 2
cluster:
  num_nodes: 4
  gpus_per_node: 8
