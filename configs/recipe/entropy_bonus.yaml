# @package _global_
# A small entropy bonus in place of the KL term, against a policy that stops exploring.
loss_fn:
  reference_policy_kl_penalty: 0
  entropy_coef: 1.0e-3
