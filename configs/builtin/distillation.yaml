# The defaults that differ when no training data is named: the built-in task has short answers, and few steps.
teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
distillation:
  rewards: [math]
  num_prompts_per_step: 16
  num_generations_per_prompt: 4
policy:
  optimizer:
    kwargs:
      lr: 5.0e-5
  generation:
    max_new_tokens: 12
