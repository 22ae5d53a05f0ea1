# @package _global_
# DAPO (Yu et al., 2025), with overlong filtering and without its soft length penalty.
grpo:
  use_leave_one_out_baseline: false
  use_dynamic_sampling: true
  overlong_filtering: true
  updates_per_rollout: 2 # clipping acts only from the second
loss_fn:
  reference_policy_kl_penalty: 0
  token_level_loss: true
  ratio_clip_min: 0.2
  ratio_clip_max: 0.28
