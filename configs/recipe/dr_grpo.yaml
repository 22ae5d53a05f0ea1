# @package _global_
# Dr. GRPO (Liu et al., 2025): no division by the rewards' deviation, or by any sampled length.
grpo:
  normalize_rewards: false
  use_leave_one_out_baseline: false
loss_fn:
  reference_policy_kl_penalty: 0
  fixed_length_normalizer: ${policy.generation.max_new_tokens}
