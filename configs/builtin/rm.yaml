# The defaults that differ when no training data is named: the built-in set has few steps.
policy:
  optimizer:
    kwargs:
      lr: 2.0e-5
