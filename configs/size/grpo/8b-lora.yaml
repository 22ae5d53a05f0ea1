# @package _global_
# What GRPO adds to ../8b-lora.yaml.
grpo:
  num_prompts_per_step: 8
policy:
  train_global_batch_size: null # an update takes the whole rollout
  generation:
    max_new_tokens: 1024
    vllm_cfg:
      gpu_memory_utilization: 0.7
