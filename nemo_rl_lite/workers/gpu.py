"""A policy worker's start-up checks and messages on a GPU."""

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig

from nemo_rl_lite.model.footprint import Footprint
from nemo_rl_lite.model.transforms.attention import UNCHECKED
from nemo_rl_lite.ops.attention.flash import flash_obstacle, takes_width
from nemo_rl_lite.workers.meter import matmul_rate


def free_gpu_bytes() -> int:
    """Returns the least free memory of any rank, so that all make the same choices. Every rank must call this."""
    free, _ = torch.cuda.mem_get_info()
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    least = torch.tensor(free + cached)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


def check_flash(model_config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries FlashAttention at the model's head dimension. Returns why it cannot be used, or None if it can."""
    if dtype == torch.float32:
        return UNCHECKED
    head_dim = model_config.get_text_config().to_dict().get("head_dim")
    if not (isinstance(head_dim, int) and takes_width(head_dim)):
        head_dim = 64  # the model's is unknown or unsupported, so this tries only the device and the dtype
    return flash_obstacle(device, dtype, head_dim)


def describe_recomputing(footprint: Footprint) -> list[str]:
    """Returns a line on how many layers activation checkpointing recomputes and why, or no line if it is off."""
    settings = footprint.config.dtensor_cfg
    if not settings.activation_checkpointing:
        return []
    tokens = footprint.config.sequence_packing.train_mb_tokens
    if settings.recomputed_layers:
        reason = "as asked"
    elif footprint.model.trace_failure:
        reason = f"since their activations could not be sized: {footprint.model.trace_failure}"
    else:
        reason = (
            f"as few as a micro-batch of {tokens} tokens needs; "
            "policy.dtensor_cfg.recomputed_layers sets another number"
        )
    recomputed = footprint.recomputed_layers(tokens)
    total = len(footprint.model.layer_weights)
    return [f"Recomputing {recomputed} of {total} layers, {reason}"]


def describe_float32(device: torch.device, tensor_core_rate: float) -> str:
    """Measures this GPU's fp32 matmul rate, and returns a line on what 16 bits would gain."""
    ratio = tensor_core_rate / matmul_rate(device, torch.float32)
    return (
        f"  float32 uses neither tensor cores nor FlashAttention: this GPU's matmuls are {ratio:.1f} times as fast "
        "in 16 bits, and activations take half the memory. Consider precision=bfloat16-mixed"
    )
