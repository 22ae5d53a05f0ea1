# @package _global_
# What GRPO adds to ../30b-a3b-2nodes.yaml.
grpo:
  num_prompts_per_step: 64
policy:
  precision: bfloat16
  train_global_batch_size: null # an update takes the whole rollout
  router_replay:
    enabled: true
  generation:
    max_new_tokens: 1024
    vllm_cfg:
      gpu_memory_utilization: 0.7
      tensor_parallel_size: 2
