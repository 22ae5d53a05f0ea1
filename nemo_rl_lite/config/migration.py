"""Advises what to use in place of a NeMo RL, TRL or verl key that we spell differently or lack."""

import re
from collections.abc import Collection

_PACKS = "examples are always packed; policy.sequence_packing.train_mb_tokens sizes every micro-batch, in tokens"

# Advice by a pattern of keys. A pattern also covers all keys below it. The first that matches wins.
NEMO_RL = {
    r"(dpo|sft|kto|rm|distillation|grpo)\.(val_batches|max_val_samples)": "use data.validation.max_rows",
    r"(dpo|sft|kto|rm|distillation|grpo)\.val_(global_|micro_)?batch_size": _PACKS,
    r"(dpo|sft|kto|rm|distillation|grpo)\.val_at_end": "drop it: the last step is always validated",
    r"sft\.only_unmask_final": "use sft.scored_turns",
    r"grpo\.val_num_generations_per_prompt": "use grpo.num_val_generations_per_prompt",
    r"grpo\.adv_estimator": "use grpo.normalize_rewards, use_leave_one_out_baseline and normalize_each_reward",
    r"loss_fn\.truncated_importance_sampling_(type|ratio_min)": "use loss_fn.importance_ratio_mask and its bounds",
    r"dpo\.preference_loss": "use dpo.loss_type",
    r"grpo\.async_grpo\.\w+": "drop it: max_trajectory_age_steps and in_flight_weight_updates are the only options",
    r"grpo\.batch_multiplier": "grpo.dynamic_sampling_max_gen_batches bounds the extra sampling",
    r"grpo\.reward_shaping": "use grpo.overlong_buffer_fraction and grpo.overlong_buffer_penalty",
    r"grpo\.reward_scaling": "add a function to grpo.rewards, and weight it in grpo.reward_weights",
    r"loss_fn\.(ratio_clip_c|use_on_policy_kl_approximation|reference_policy_kl_type|kl_\w+)": (
        "there is none; grpo.loss names a loss of your own"
    ),
    r"checkpointing\.checkpoint_must_save_by": (
        "checkpointing.save_period_minutes saves by the clock, and SIGTERM saves and stops the run"
    ),
    r"checkpointing\.(model_save_format|save_consolidated)": "drop it: model/ is always whole safetensors",
    r"policy\.megatron_cfg": "there is no Megatron backend; policy.dtensor_cfg sets the layout and policy.fp8_cfg FP8",
    r"policy\.(dynamic_batching|logprob_batch_size)": _PACKS,
    r"policy\.sequence_packing\.(enabled|algorithm|logprob_mb_tokens|microbatch_order|sequence_length_round)": _PACKS,
    r"policy\.(logprob_chunk_size|make_sequence_length_divisible_by|generation_batch_size)": (
        "drop it: it is chosen for you"
    ),
    r"policy\.offload_optimizer_for_logprob": "use policy.dtensor_cfg.cpu_offload, or dpo.reference=offloaded",
    r"policy\.refit_buffer_size_gb": "use policy.generation.refit_bucket_mib",
    r"policy\.dtensor_cfg\.(enabled|_v2|automodel_kwargs|clear_cache_every_n_steps)": "drop it: there is one backend",
    r"policy\.dtensor_cfg\.custom_parallel_plan": "drop it: the model's own base_model_tp_plan is used",
    r"policy\.dtensor_cfg\.env_vars": "export them; the driver's HF_, NCCL_ and VLLM_ variables reach the workers",
    r"policy\.dtensor_cfg\.lora_cfg\.(match_all_linear|exclude_modules)": (
        "use policy.dtensor_cfg.lora_cfg.target_modules; null is every linear layer"
    ),
    r"policy\.dtensor_cfg\.lora_cfg\.(dropout\w*|lora_A_init|use_triton)": (
        "drop it: adapters are peft's defaults, with no dropout"
    ),
    r"policy\.optimizer\.kwargs\.(foreach|fused)": "drop it: AdamW is always fused",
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

# Our key for each of TRL's. Where it depends on the algorithm, a | parts the alternatives.
TRL = {
    "model_name_or_path": "policy.model_name",
    "model_revision": "policy.revision",
    "learning_rate": "policy.optimizer.kwargs.lr",
    "lr_scheduler_type": "policy.scheduler.name",
    "beta": "dpo.reference_policy_kl_penalty|kto.beta|loss_fn.reference_policy_kl_penalty",
    "max_steps": "ALGORITHM.max_num_steps",
    "num_train_epochs": "ALGORITHM.max_num_epochs",
    "eval_steps": "ALGORITHM.val_period",
    "adam_epsilon": "policy.optimizer.kwargs.eps",
    "adam_beta1": "policy.optimizer.kwargs.betas",
    "adam_beta2": "policy.optimizer.kwargs.betas",
    "optim": "policy.optimizer.name",
    "run_name": "logger.wandb.name",
    "save_total_limit": "checkpointing.keep_top_k",
    "metric_for_best_model": "checkpointing.metric_name",
    "lora_r": "policy.dtensor_cfg.lora_cfg.dim",
    "lora_alpha": "policy.dtensor_cfg.lora_cfg.alpha",
    "lora_target_modules": "policy.dtensor_cfg.lora_cfg.target_modules",
    "lora_modules_to_save": "policy.dtensor_cfg.lora_cfg.modules_to_save",
    "max_seq_length": "policy.max_total_sequence_length",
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

# Likewise for verl's.
VERL = {
    "actor_rollout_ref.model.path": "policy.model_name",
    "actor_rollout_ref.model.lora_rank": "policy.dtensor_cfg.lora_cfg.dim, with its enabled=true",
    "actor_rollout_ref.model.enable_gradient_checkpointing": "policy.dtensor_cfg.activation_checkpointing",
    "actor_rollout_ref.actor.optim.lr": "policy.optimizer.kwargs.lr",
    "actor_rollout_ref.actor.ppo_mini_batch_size": "policy.train_global_batch_size, which counts completions",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": "policy.sequence_packing.train_mb_tokens",
    "actor_rollout_ref.actor.ppo_epochs": "grpo.updates_per_rollout",
    "actor_rollout_ref.actor.kl_loss_coef": "loss_fn.reference_policy_kl_penalty",
    "actor_rollout_ref.actor.clip_ratio_low": "loss_fn.ratio_clip_min",
    "actor_rollout_ref.actor.clip_ratio_high": "loss_fn.ratio_clip_max",
    "actor_rollout_ref.actor.entropy_coeff": "loss_fn.entropy_coef",
    "actor_rollout_ref.rollout.n": "grpo.num_generations_per_prompt",
    "actor_rollout_ref.rollout.tensor_model_parallel_size": "policy.generation.vllm_cfg.tensor_parallel_size",
    "algorithm.norm_adv_by_std_in_grpo": "grpo.normalize_rewards",
    "custom_reward_function.path": "grpo.rewards, as in [file.py:compute_score]",
    "data.train_files": "data.train.data_path",
    "data.val_files": "data.validation.data_path",
    "data.train_batch_size": "grpo.num_prompts_per_step|policy.train_global_batch_size",
    "data.max_response_length": "policy.generation.max_new_tokens",
    "data.max_prompt_length": "policy.max_total_sequence_length, which counts the reply too",
    "trainer.n_gpus_per_node": "cluster.gpus_per_node",
    "trainer.nnodes": "cluster.num_nodes",
    "trainer.total_epochs": "ALGORITHM.max_num_epochs",
    "trainer.test_freq": "ALGORITHM.val_period",
    "trainer.save_freq": "checkpointing.save_period",
    "trainer.project_name": "logger.wandb.project",
    "trainer.experiment_name": "logger.wandb.name",
    "trainer.default_local_dir": "output_dir",
}


def _ours(text: str, known_keys: Collection[str]) -> str | None:
    """Returns the alternative of an entry of TRL or VERL that a config with these keys has, if there is one."""
    algorithm = next(key.partition(".")[0] for key in known_keys if key.endswith(".max_num_steps"))
    for alternative in text.replace("ALGORITHM", algorithm).split("|"):
        key = re.split("[ ,=]", alternative)[0]
        if key in known_keys or "." not in key:
            return alternative
    return None


def nemo_rl_advice(key: str) -> str | None:
    return next((text for pattern, text in NEMO_RL.items() if re.match(rf"({pattern})(\.|$)", key)), None)


def advice(key: str, known_keys: Collection[str]) -> str | None:
    """Returns the advice for an unknown key, or None if there is none. TRL's may be typed inside any section."""
    text = nemo_rl_advice(key)
    if text:
        return f"{key} is NeMo RL's; {text}"
    word = key.rpartition(".")[2]
    is_betas = key.endswith("kwargs.beta")
    for library, entry in (("verl", VERL.get(key)), ("TRL", None if is_betas else TRL.get(word))):
        ours = entry and _ours(entry, known_keys)
        if ours:
            return f"{key} is {library}'s; use {ours}"
    return None
