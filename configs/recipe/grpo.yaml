# @package _global_
# GRPO as in DeepSeekMath (Shao et al., 2024): each completion weighs the same, however long it is.
grpo:
  normalize_rewards: true
  use_leave_one_out_baseline: false
loss_fn:
  reference_policy_kl_penalty: 0.04
  token_level_loss: false
