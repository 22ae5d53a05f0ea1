# @package _global_
policy:
  precision: bfloat16
