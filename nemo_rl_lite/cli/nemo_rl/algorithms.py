"""Converts the sections of NeMo RL's algorithms, and its checkpointing."""

from nemo_rl_lite.cli.nemo_rl.conversion import Conversion

_MASKS = {"icepop": "token", "seq-mask-tis": "sequence"}


def _convert_schedule(conversion: Conversion) -> None:
    name = conversion.algorithm
    if conversion.get(f"{name}.max_num_steps", 1) < 1:
        conversion.take(f"{name}.max_num_steps")
    conversion.ours[f"{name}.val_period"] = max(0, conversion.take(f"{name}.val_period", 0))
    batches = conversion.take(f"{name}.val_batches", 0)
    limit = conversion.take(f"{name}.max_val_samples") or batches * conversion.take(f"{name}.val_global_batch_size", 0)
    if limit > 0:
        conversion.ours["data.validation.max_rows"] = limit
    conversion.rename(f"{name}.val_num_generations_per_prompt", f"{name}.num_val_generations_per_prompt")
    if (
        conversion.get("policy.generation.backend")
        and conversion.ours.get(f"{name}.num_val_generations_per_prompt", 1) == 1
    ):
        conversion.note("validation", "with one completion of each prompt it is greedy here, and sampled there")


def _convert_advantages(conversion: Conversion) -> None:
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        conversion.rename(f"grpo.{name}", f"grpo.{name}")
        conversion.rename(f"grpo.adv_estimator.{name}", f"grpo.{name}")
    estimator = conversion.take("grpo.adv_estimator.name", "grpo")
    if estimator == "gdpo":
        conversion.ours["grpo.normalize_each_reward"] = True
    elif estimator != "grpo":
        conversion.note(f"grpo.adv_estimator.name={estimator}", "dropped; advantages are GRPO's, within each group")
    if conversion.ours.get("grpo.use_leave_one_out_baseline") and conversion.ours.get("grpo.normalize_rewards"):
        meaning = "advantages are divided by the whole group's standard deviation here, and by the others' there"
        conversion.note("grpo.use_leave_one_out_baseline", meaning)

    buffer = conversion.take("grpo.reward_shaping.overlong_buffer_length")
    if buffer and conversion.get("grpo.reward_shaping.stop_properly_penalty_coef") is None:
        limit = conversion.get("policy.generation.max_new_tokens", buffer)
        conversion.take("grpo.reward_shaping.enabled")
        conversion.ours["grpo.overlong_buffer_fraction"] = min(1, buffer / limit)
        conversion.rename("grpo.reward_shaping.overlong_buffer_penalty", "grpo.overlong_buffer_penalty")
        if conversion.take("grpo.reward_shaping.max_response_length") != limit:
            conversion.note(
                "grpo.reward_shaping.max_response_length", f"the penalty is full at max_new_tokens, {limit}"
            )


def _convert_importance_sampling(conversion: Conversion) -> None:
    key = "loss_fn.truncated_importance_sampling"
    kind = conversion.take(f"{key}_type")
    ratio = conversion.take(f"{key}_ratio")
    conversion.ours[f"{key}_ratio"] = None if kind in _MASKS else ratio
    if kind in _MASKS:
        conversion.ours |= {"loss_fn.importance_ratio_mask": _MASKS[kind], "loss_fn.importance_ratio_max": ratio}
        conversion.rename(f"{key}_ratio_min", "loss_fn.importance_ratio_min")


def _convert_grpo(conversion: Conversion) -> None:
    _convert_advantages(conversion)
    _convert_importance_sampling(conversion)
    if conversion.get("loss_fn.reference_policy_kl_type") == "k3":  # which is ours
        conversion.take("loss_fn.reference_policy_kl_type")


def _convert_distillation(conversion: Conversion) -> None:
    for name in ("kl_type", "mixed_kl_weight"):
        conversion.rename(f"loss_fn.{name}", f"distillation.{name}")
    conversion.rename("teacher.model_name", "teacher.model_name")
    if conversion.take_section("teacher"):
        conversion.note("teacher", "all but model_name is dropped; the teacher has the student's precision and layout")
    if conversion.get("distillation.topk_logits_k"):
        conversion.note("distillation.topk_logits_k", "the tokens outside the top k count as one more outcome here")
    if conversion.take("policy.train_global_batch_size"):
        conversion.note("policy.train_global_batch_size", "dropped; each step is one update on all of its samples")
    if not conversion.get("policy.generation.backend"):
        conversion.ours["distillation.on_policy"] = False


def _convert_checkpointing(conversion: Conversion) -> None:
    folder = conversion.take("checkpointing.checkpoint_dir")
    if folder:
        conversion.ours["output_dir"] = folder
        conversion.note("checkpointing.checkpoint_dir", "becomes output_dir, which holds all that the run writes")
    theirs = conversion.take("checkpointing.metric_name")
    section, _, spelling = str(theirs).partition(":")
    name = next((ending for ending in ("loss", "accuracy", "reward") if spelling.endswith(ending)), None)
    period = conversion.ours[f"{conversion.algorithm}.val_period"]
    has_data = any(key.startswith("data.validation") and not key.endswith("max_rows") for key in conversion.ours)
    validates_at_saves = has_data and period and conversion.get("checkpointing.save_period", 1) % period == 0
    if name and (section == "train" or validates_at_saves):
        conversion.ours["checkpointing.metric_name"] = f"{'train' if section == 'train' else 'validation'}/{name}"
    elif theirs:
        conversion.take("checkpointing.higher_is_better")
        conversion.note(f"checkpointing.metric_name={theirs}", "dropped, as not every checkpoint would have it here")


def convert_algorithm(conversion: Conversion) -> None:
    """Converts what follows from the algorithm, once the data has been."""
    _convert_schedule(conversion)
    if conversion.algorithm == "grpo":
        _convert_grpo(conversion)
    elif conversion.algorithm == "distillation":
        _convert_distillation(conversion)
    elif conversion.algorithm == "sft":
        conversion.ours["sft.scored_turns"] = "last" if conversion.take("sft.only_unmask_final") else "all"
    elif conversion.algorithm == "rm":
        conversion.take_section("policy.reward_model_cfg")  # which the algorithm implies here
    _convert_checkpointing(conversion)
