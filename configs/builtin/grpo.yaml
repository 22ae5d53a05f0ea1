# The defaults that differ when no training data is named: the built-in task has short answers, and few steps.
policy:
  optimizer:
    kwargs:
      lr: 2.0e-5
  generation:
    max_new_tokens: 12
