"""Advises what to use in place of a NeMo RL or TRL key that we spell differently or lack."""

import re

_PACKS = "examples are always packed; policy.sequence_packing.train_mb_tokens sizes every micro-batch, in tokens"

# Advice by a pattern of keys. A pattern also covers all keys below it. The first that matches wins.
NEMO_RL = {
    r"(dpo|sft|kto|rm|distillation|grpo)\.(val_batches|max_val_samples)": (
        "the whole validation set is scored; size it with data.validation_fraction"
    ),
    r"(dpo|sft|kto|rm|distillation|grpo)\.val_(global_|micro_)?batch_size": _PACKS,
    r"(dpo|sft|kto|rm|distillation|grpo)\.val_at_end": "drop it: the last step is always validated",
    r"dpo\.preference_loss": "use dpo.loss_type",
    r"grpo\.async_grpo\.\w+": "drop it: max_trajectory_age_steps and in_flight_weight_updates are the only options",
    r"grpo\.batch_multiplier": "grpo.dynamic_sampling_max_gen_batches bounds the extra sampling",
    r"grpo\.reward_(shaping|scaling)": "add a function to grpo.rewards, and weight it in grpo.reward_weights",
    r"loss_fn\.(ratio_clip_c|use_on_policy_kl_approximation|reference_policy_kl_type|kl_\w+)": (
        "there is none; grpo.loss names a loss of your own"
    ),
    r"checkpointing\.checkpoint_must_save_by": "send SIGTERM ahead of the deadline, which saves and stops the run",
    r"checkpointing\.(model_save_format|save_consolidated)": "drop it: model/ is always whole safetensors",
    r"policy\.megatron_cfg": "there is no Megatron backend; policy.dtensor_cfg sets the layout and policy.fp8_cfg FP8",
    r"policy\.(dynamic_batching|sequence_packing|logprob_batch_size)": _PACKS,
    r"policy\.(logprob_chunk_size|make_sequence_length_divisible_by|generation_batch_size)": (
        "drop it: it is chosen for you"
    ),
    r"policy\.offload_optimizer_for_logprob": "use policy.dtensor_cfg.cpu_offload, or dpo.reference=offloaded",
    r"policy\.refit_buffer_size_gb": "use policy.generation.refit_bucket_mib",
    r"policy\.dtensor_cfg\.(enabled|_v2|automodel_kwargs|clear_cache_every_n_steps)": "drop it: there is one backend",
    r"policy\.dtensor_cfg\.custom_parallel_plan": "drop it: the model's own base_model_tp_plan is used",
    r"policy\.dtensor_cfg\.env_vars": "set them in the environment that Ray starts in",
    r"policy\.dtensor_cfg\.lora_cfg\.(match_all_linear|exclude_modules)": (
        "use policy.dtensor_cfg.lora_cfg.target_modules; null is every linear layer"
    ),
    r"policy\.dtensor_cfg\.lora_cfg\.(dropout\w*|lora_A_init|use_triton)": (
        "drop it: adapters are peft's defaults, with no dropout"
    ),
    r"policy\.optimizer\.(name|kwargs\.(foreach|fused))": "drop it: the optimizer is always a fused AdamW",
    r"policy\.scheduler(\.kwargs|\.milestones)?$|policy\.scheduler\.kwargs": (
        "use policy.scheduler.name and policy.scheduler.warmup_steps"
    ),
    r"policy\.generation\.vllm_cfg\.max_model_len|data\.max_input_seq_length": "use policy.max_total_sequence_length",
    r"policy\.generation\.vllm_cfg\.async_engine": "use grpo.async_grpo.enabled",
    r"policy\.generation\.vllm_cfg\.(pipeline|expert)_parallel_size": (
        "only policy.generation.vllm_cfg.tensor_parallel_size splits an engine"
    ),
    r"policy\.generation\.vllm_cfg\.(use_deep_gemm|num_\w+_layers_in_bf16)": (
        "drop it, or give vLLM's own argument in policy.generation.vllm_kwargs"
    ),
    r"data\.dataset_name": "use data.train.dataset_name, with a hub id",
    r"data\.train_(data_path|split)": "use data.train.data_path and data.train.split",
    r"data\.val_(data_paths?|split)": "use data.validation.data_path and data.validation.split",
    r"data\.(\w+\.)?split_validation_size": "use data.validation_fraction",
    r"data\.(\w+\.)?(input|output|prompt|chosen|rejected)_key": "use data.columns, as in data.columns.prompt=NAME",
    r"data\.(\w+\.)?(system_)?prompt_file": "use data.system_prompt or policy.tokenizer.chat_template",
    r"data\.(add_bos|add_eos|add_generation_prompt)": "the template decides; see policy.tokenizer.chat_template",
    r"data\.default": "set the keys under data, data.train and data.validation",
    r"env": "use grpo.rewards, and for several turns grpo.tools, grpo.environment or grpo.agent",
    r"logger\.(log_dir|tensorboard)": "logs go under output_dir; logger.tensorboard_enabled turns TensorBoard on",
    r"logger\.(mlflow|swanlab)(_enabled)?": (
        "use logger.wandb_enabled or logger.tensorboard_enabled, or read metrics.jsonl"
    ),
    r"logger\.(monitor_gpus|gpu_monitoring)": "drop it: wandb records the driver's node, and performance/ the workers",
    r"logger\.num_val_samples_to_print": "grpo.num_logged_samples sets how many go to samples.jsonl and wandb",
}

# Our key for each of TRL's.
TRL = {
    "model_name_or_path": "policy.model_name",
    "model_revision": "policy.revision",
    "learning_rate": "policy.optimizer.kwargs.lr",
    "lr_scheduler_type": "policy.scheduler.name",
    "beta": "dpo.reference_policy_kl_penalty, kto.beta, or loss_fn.reference_policy_kl_penalty in GRPO",
    "max_steps": "dpo.max_num_steps, or the same in another algorithm's section",
    "num_train_epochs": "dpo.max_num_epochs, or the same in another algorithm's section",
    "eval_steps": "dpo.val_period, or the same in another algorithm's section",
    "per_device_train_batch_size": "policy.sequence_packing.train_mb_tokens",
    "gradient_accumulation_steps": "policy.train_global_batch_size, which counts a whole step's examples",
    "gradient_checkpointing": "policy.dtensor_cfg.activation_checkpointing",
    "bf16": "precision=bfloat16-mixed",
    "max_length": "policy.max_total_sequence_length",
    "max_completion_length": "policy.generation.max_new_tokens",
    "num_generations": "grpo.num_generations_per_prompt",
    "use_vllm": "policy.generation.backend",
    "use_peft": "policy.dtensor_cfg.lora_cfg.enabled",
    "precompute_ref_log_probs": "dpo.reference=precomputed",
    "save_steps": "checkpointing.save_period",
    "report_to": "logger.wandb_enabled and logger.tensorboard_enabled",
}


def advice(key: str) -> str | None:
    """Returns the advice for an unknown key, or None if there is none."""
    if key in TRL:
        return f"{key} is TRL's; use {TRL[key]}"
    for pattern, text in NEMO_RL.items():
        if re.match(rf"({pattern})(\.|$)", key):
            return f"{key} is NeMo RL's; {text}"
    return None
