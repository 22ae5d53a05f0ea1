# @package _global_
# CISPO (MiniMax, 2025): the ratio is capped as a weight, so that no token loses its gradient.
grpo:
  use_leave_one_out_baseline: false
  updates_per_rollout: 2 # the cap acts only from the second
loss_fn:
  reference_policy_kl_penalty: 0
  use_cispo: true
  ratio_clip_max: 4.0
