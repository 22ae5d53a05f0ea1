"""What a policy worker checks and reports at start-up on a GPU."""

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig

from nemo_rl_lite.model.footprint import Footprint
from nemo_rl_lite.model.transforms.attention import UNCHECKED
from nemo_rl_lite.ops.attention.flash import flash_obstacle, takes_width
from nemo_rl_lite.workers.meter import matmul_rate


def free_gpu_bytes() -> int:
    """The least that any worker has, so that all make the same choices. Every rank must call this."""
    free, _ = torch.cuda.mem_get_info()
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    least = torch.tensor(free + cached)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


def check_flash(model_config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why FlashAttention cannot serve, if it cannot. It is tried at the model's head width, where that is known."""
    if dtype == torch.float32:
        return UNCHECKED
    width = model_config.get_text_config().to_dict().get("head_dim")
    return flash_obstacle(device, dtype, width if isinstance(width, int) and takes_width(width) else 64)


def describe_recomputing(footprint: Footprint) -> list[str]:
    layout, tokens = footprint.config.dtensor_cfg, footprint.config.sequence_packing.train_mb_tokens
    if not layout.activation_checkpointing:
        return []
    reason = f"as few as a pack of {tokens} tokens needs; policy.dtensor_cfg.recomputed_layers sets another number"
    if layout.recomputed_layers:
        reason = "as asked"
    elif footprint.model.trace_failure:
        reason = f"since their activations could not be sized: {footprint.model.trace_failure}"
    return [
        f"Recomputing {footprint.recomputed_layers(tokens)} of {len(footprint.model.layer_weights)} layers, {reason}"
    ]


def describe_float32(device: torch.device, tensor_core_rate: float) -> str:
    ratio = tensor_core_rate / matmul_rate(device, torch.float32)
    return (
        f"  float32 uses neither tensor cores nor FlashAttention: this GPU multiplies {ratio:.1f} times as fast in "
        "16 bits, and keeps half the activations. Consider precision=bfloat16-mixed"
    )
