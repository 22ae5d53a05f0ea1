# @package _global_
# What GRPO adds to ../32b-4nodes.yaml.
grpo:
  num_prompts_per_step: 96
policy:
  precision: bfloat16
  train_global_batch_size: null # an update takes the whole rollout
  generation:
    max_new_tokens: 1024
    colocated:
      enabled: false
      resources:
        num_nodes: 1
    vllm_cfg:
      gpu_memory_utilization: 0.8
      tensor_parallel_size: 4
