# @package _global_
policy:
  precision: float32
