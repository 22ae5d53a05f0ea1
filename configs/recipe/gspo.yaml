# @package _global_
# GSPO (Zheng et al., 2025): one ratio for each completion, which varies far less than a token's and is clipped tightly.
grpo:
  use_leave_one_out_baseline: false
  updates_per_rollout: 2 # clipping acts only from the second
loss_fn:
  reference_policy_kl_penalty: 0
  token_level_loss: false
  sequence_level_importance_ratios: true
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4
