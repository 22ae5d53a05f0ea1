# @package _global_
# DAPO (Yu et al., 2025), with its soft length penalty in place of overlong filtering.
defaults:
  - dapo
  - _self_
grpo:
  overlong_filtering: false
  overlong_buffer_fraction: 0.2
