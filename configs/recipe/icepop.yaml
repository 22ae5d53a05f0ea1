# @package _global_
# IcePop (Ling Team, 2025): tokens on which the sampler and the trainer disagree are masked, and the rest weighed.
loss_fn:
  reference_policy_kl_penalty: 0
  use_importance_sampling_correction: true
  truncated_importance_sampling_ratio: null
  importance_ratio_mask: token
