# @package _global_
# GDPO (Liu et al., 2026): each of several rewards is normalized apart.
grpo:
  use_leave_one_out_baseline: false
  normalize_each_reward: true
