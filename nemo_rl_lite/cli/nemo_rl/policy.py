"""Converts NeMo RL's `policy` section, for either of its backends."""

from typing import Any

from nemo_rl_lite.cli.nemo_rl.conversion import Conversion
from nemo_rl_lite.config.generation import OWN_VLLM_ARGUMENTS

_LAYOUT = "policy.dtensor_cfg"
_LORA = "policy.dtensor_cfg.lora_cfg"
_MEGATRON = "policy.megatron_cfg"
_FROM_MEGATRON = {
    "tensor_model_parallel_size": f"{_LAYOUT}.tensor_parallel_size",
    "context_parallel_size": f"{_LAYOUT}.context_parallel_size",
    "expert_model_parallel_size": f"{_LAYOUT}.expert_parallel_size",
    "sequence_parallel": f"{_LAYOUT}.sequence_parallel",
    "activation_checkpointing": f"{_LAYOUT}.activation_checkpointing",
    "peft.enabled": f"{_LORA}.enabled",
    "peft.dim": f"{_LORA}.dim",
    "peft.alpha": f"{_LORA}.alpha",
    "optimizer.lr": "policy.optimizer.kwargs.lr",
    "optimizer.weight_decay": "policy.optimizer.kwargs.weight_decay",
    "optimizer.adam_eps": "policy.optimizer.kwargs.eps",
    "scheduler.lr_warmup_iters": "policy.scheduler.warmup_steps",
}


def _convert_megatron(conversion: Conversion) -> None:
    conversion.take(f"{_MEGATRON}.enabled")
    conversion.note(
        _MEGATRON, "there is no Megatron or pipeline parallelism; `nemo-rl-lite plan` says if the rest fits"
    )
    for unused in ("policy.optimizer", "policy.scheduler"):  # those are DTensor's
        conversion.take(unused)
        conversion.take_section(unused)
    for theirs, ours in _FROM_MEGATRON.items():
        conversion.rename(f"{_MEGATRON}.{theirs}", ours)
    betas = [conversion.take(f"{_MEGATRON}.optimizer.adam_beta{number}") for number in (1, 2)]
    if None not in betas:
        conversion.ours["policy.optimizer.kwargs.betas"] = betas
    style = conversion.get(f"{_MEGATRON}.scheduler.lr_decay_style")
    if style in ("constant", "linear", "cosine"):
        conversion.rename(f"{_MEGATRON}.scheduler.lr_decay_style", "policy.scheduler.name")
    if style in ("linear", "cosine"):
        conversion.rename(f"{_MEGATRON}.optimizer.min_lr", "policy.scheduler.min_lr")


def _convert_scheduler(conversion: Conversion) -> None:
    """Reads a list of torch's schedulers, or a single one, as a warm-up and a decay."""
    key = "policy.scheduler"
    single = conversion.take_section(key)
    kwargs = {name.removeprefix("kwargs."): value for name, value in single.items()}
    stages: list[dict[str, Any]] = conversion.take(key) or (
        [{"name": single.get("name"), "kwargs": kwargs}] if single else []
    )
    for stage in stages:
        name = str(stage.get("name")).rpartition(".")[2]
        options = stage.get("kwargs") or {}
        start = options.get("start_factor", 1 / 3)
        end = options.get("end_factor", 1.0)
        if name == "LinearLR" and start < end:
            conversion.ours[f"{key}.warmup_steps"] = options.get("total_iters", 5)
            conversion.note(key, f"the warm-up starts at 1 / warmup_steps of the peak, and not at {start:g} of it")
        elif name in ("LinearLR", "CosineAnnealingLR"):
            is_linear = name == "LinearLR"
            conversion.ours[f"{key}.name"] = "linear" if is_linear else "cosine"
            peak = conversion.get("policy.optimizer.kwargs.lr", 0)
            conversion.ours[f"{key}.min_lr"] = end * peak if is_linear else options.get("eta_min", 0)
            length = options.get("total_iters") or options.get("T_max")
            conversion.note(key, f"the decay lasts to the end of the run, and not for {length} steps")
        elif "milestones" not in stage and (name != "ConstantLR" or options.get("factor") != 1):
            conversion.note(
                key, f"{stage.get('name')} is dropped; there are only a warm-up and a linear or cosine decay"
            )


def _convert_optimizer(conversion: Conversion) -> None:
    name = conversion.take("policy.optimizer.name", "torch.optim.AdamW")
    if name.endswith("Muon"):
        conversion.ours["policy.optimizer.name"] = "muon"
    if name != "torch.optim.AdamW":
        conversion.note(
            "policy.optimizer.name", f"{name} becomes {conversion.ours.get('policy.optimizer.name', 'adamw')}"
        )


def _convert_tokenizer(conversion: Conversion) -> None:
    key = "policy.tokenizer.chat_template"
    if conversion.get("policy.tokenizer.name") == conversion.get("policy.model_name"):
        conversion.take("policy.tokenizer.name")
    if key in conversion.theirs and conversion.get(key) is None:
        conversion.take(key)
        conversion.ours[key] = "passthrough"
        conversion.note(f"{key}=null", "becomes passthrough, as it means there; here null is the tokenizer's template")
    elif str(conversion.get(key)).lower() == "default":
        conversion.take(key)


def _convert_micro_batches(conversion: Conversion) -> None:
    sizes = [
        conversion.take_section(f"policy.{name}").get("train_mb_tokens")
        for name in ("sequence_packing", "dynamic_batching")
    ]
    sequences = conversion.take("policy.train_micro_batch_size", 1)
    tokens = sizes[0] or sizes[1] or sequences * conversion.get("policy.max_total_sequence_length", 0)
    if tokens:
        conversion.ours["policy.sequence_packing.train_mb_tokens"] = tokens
        theirs = "policy.train_micro_batch_size, policy.sequence_packing and policy.dynamic_batching"
        conversion.note(theirs, f"examples are always packed, into micro-batches of {tokens} tokens")


def _convert_generation(conversion: Conversion) -> None:
    key = "policy.generation"
    backend = conversion.take(f"{key}.backend")
    if backend not in (None, "vllm"):
        conversion.note(f"{key}.backend={backend}", "vLLM samples if it is installed, and otherwise our own sampler")
    precision = conversion.take(f"{key}.vllm_cfg.precision")
    if precision not in (None, conversion.get("policy.precision")):
        conversion.note(f"{key}.vllm_cfg.precision={precision}", "dropped; the sampler computes as the policy does")
    if conversion.get(f"{key}.vllm_cfg.enforce_eager") is False:
        conversion.take(f"{key}.vllm_cfg.enforce_eager")
    if conversion.get(f"{key}.top_k", 1) < 1:
        conversion.take(f"{key}.top_k")
    if conversion.get(f"{key}.colocated.enabled"):
        conversion.take_section(f"{key}.colocated.resources")
    for name in list(conversion.get(f"{key}.vllm_kwargs", {})):
        if name in OWN_VLLM_ARGUMENTS:
            del conversion.theirs[f"{key}.vllm_kwargs"][name]
            conversion.note(f"{key}.vllm_kwargs.{name}", f"dropped; the key for it is {OWN_VLLM_ARGUMENTS[name]}")


def convert_policy(conversion: Conversion) -> None:
    if conversion.take("policy.precision") == "bfloat16":
        conversion.ours["policy.precision"] = "bfloat16-mixed"
        meaning = "becomes bfloat16-mixed, which has fp32 weights as there; here bfloat16 stores them in bf16"
        conversion.note("policy.precision=bfloat16", meaning)
    else:
        conversion.rename("policy.precision", "policy.precision")
    if conversion.get(f"{_MEGATRON}.enabled"):
        _convert_megatron(conversion)
    else:
        _convert_optimizer(conversion)
        _convert_scheduler(conversion)
    _convert_tokenizer(conversion)
    _convert_micro_batches(conversion)
    _convert_generation(conversion)
    if conversion.take(f"{_LORA}.match_all_linear"):
        conversion.take(f"{_LORA}.target_modules")
    elif conversion.get(f"{_LORA}.target_modules"):
        conversion.ours[f"{_LORA}.target_modules"] = [
            name.strip("*.") for name in conversion.take(f"{_LORA}.target_modules")
        ]
    tensor_parallel = conversion.ours.get(f"{_LAYOUT}.tensor_parallel_size") or conversion.get(
        f"{_LAYOUT}.tensor_parallel_size", 1
    )
    if tensor_parallel == 1:  # it has no effect there, and is refused here
        conversion.take(f"{_LAYOUT}.sequence_parallel")
        conversion.ours.pop(f"{_LAYOUT}.sequence_parallel", None)
