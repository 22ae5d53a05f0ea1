# The defaults that differ when no training data is named: the built-in task has short answers, which are
# rarely right at first, and few steps.
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 16
policy:
  optimizer:
    kwargs:
      lr: 2.0e-5
  generation:
    max_new_tokens: 12
