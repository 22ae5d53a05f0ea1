"""Our attention, as transformers calls it: a continuation's queries meet its prompt's keys and its own.

transformers asks for one mask for each kind of layer and hands it to those layers. We answer with a `PackMask`, so
sliding windows and chunks follow the model's own rule, and a recomputed layer still knows its pack.
"""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops import attention
from nemo_rl_lite.ops.attention import flash
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.parallel.collectives import all_to_all

IMPLEMENTATION = "shared_prompt"
UNCHECKED = "FlashAttention has not been checked"
_pack: ContextVar[tuple[tuple[Segment, ...], DeviceMesh | None, str | None]] = ContextVar("pack")


@contextmanager
def attending_within(
    segments: tuple[Segment, ...], context_mesh: DeviceMesh | None = None, flash_obstacle: str | None = UNCHECKED
) -> Iterator[None]:
    """With a `context_mesh`, each of its ranks holds an equal run of the segments' rows."""
    token = _pack.set((segments, context_mesh, flash_obstacle))
    try:
        yield
    finally:
        _pack.reset(token)


def _recipe(mask_function: Callable[..., Tensor]) -> list[Any]:
    """What a mask function is made of: its code, and that of the functions and numbers that it has captured."""
    recipe: list[Any] = [mask_function.__code__]
    for value in inspect.getclosurevars(mask_function).nonlocals.values():
        if isinstance(value, tuple):
            recipe += [_recipe(part) for part in value]
        else:
            recipe.append(value if isinstance(value, int) else id(value))
    return recipe


def _is_window(mask_function: Callable[..., Tensor], size: int) -> bool:
    return _recipe(mask_function) == _recipe(sliding_window_causal_mask_function(size))


class PackMask:
    """Knows transformers' causal and sliding-window masks, which our kernels take. Any other stays a rule."""

    def __init__(
        self,
        mask_function: Callable[..., Tensor],
        device: torch.device,
        use_vmap: bool,
        local_size: int | None = None,
        **_: Any,
    ) -> None:
        if use_vmap:
            raise NotImplementedError("its attention mask has a rule of its own")
        segments, self.context_mesh, self.flash_obstacle = _pack.get()
        if mask_function is causal_mask_function:
            self.contexts = Contexts(segments, device)
        elif local_size and _is_window(mask_function, local_size):
            self.contexts = Contexts(segments, device, window=local_size)
        else:
            first = torch.zeros(1, 1, dtype=torch.long, device=device)  # as batch and head index
            self.contexts = Contexts(segments, device, rule=functools.partial(mask_function, first, first))


def _obstacle(q: Tensor, v: Tensor, mask: PackMask, softcap: float | None) -> str | None:
    """Why this layer cannot have the device's own kernel."""
    if mask.contexts.rule or v.shape[2] != q.shape[2]:
        return "their mask is neither causal nor a window" if mask.contexts.rule else "their values are wider than keys"
    if not q.is_cuda:
        return None if cpu.supports(q, v) else "our CPU kernels are not in use"
    if q.dtype == torch.float32:
        return "FlashAttention takes no float32"
    if softcap is not None:
        return "torch's FlashAttention takes no softcap"
    return mask.flash_obstacle if flash.takes_width(q.shape[2]) else f"FlashAttention takes no width of {q.shape[2]}"


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: PackMask, scale: float, softcap: float | None) -> tuple[Tensor, str]:
    """Also says which kernel ran."""
    if obstacle := _obstacle(q, v, mask, softcap):
        kernel = f"PyTorch's products, a block at a time, since {obstacle}"
        return attention.by_blocks(q, k, v, mask.contexts, scale, softcap), kernel
    if q.is_cuda:
        return flash.flash(q, k, v, mask.contexts, scale), "FlashAttention"
    return attention.on_cpu(q, k, v, mask.contexts, scale, softcap), "our CPU kernel"


def describe_attention(model: nn.Module) -> str:
    """What the last forward pass ran."""
    kernels = Counter(module.attention_kernel for module in model.modules() if hasattr(module, "attention_kernel"))
    return "; ".join(f"{count} layer(s) on {kernel}" for kernel, count in kernels.items()) or "the model's own"


@torch.compiler.disable  # tracing would specialize on each pack's segments
def _pack_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,  # never applied: the policy and its reference must agree
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, rows, width) and returns (1, rows, heads, width)."""
    if not isinstance(attention_mask, PackMask):
        raise NotImplementedError("it builds its own attention mask")
    for name, option in options.items():
        # Such as a bias or sparse indices, which may do nothing on the probe's few tokens and much on a real pack.
        if isinstance(option, Tensor) and name != "position_ids":
            raise NotImplementedError("it uses attention sinks" if name == "s_aux" else f"its attention takes {name}")

    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if mesh := attention_mask.context_mesh:  # Ulysses: trade some rows of all heads for all rows of some heads
        k, v = (t.repeat_interleave(math.lcm(t.shape[1], mesh.size()) // t.shape[1], dim=1) for t in (k, v))
        q, k, v = (all_to_all(t, mesh, split=1, join=0) for t in (q, k, v))
    if q.is_cpu:
        q, k, v = q.float(), k.float(), v.float()
    width = v.shape[2]
    if width < q.shape[2]:  # as in latent attention. The kernels take one width
        v = F.pad(v, (0, q.shape[2] - width))
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    output, vars(module)["attention_kernel"] = _attend(q, k, v, attention_mask, scale, softcap)
    output = (output if width == v.shape[2] else output[..., :width].contiguous()).to(query.dtype)
    return (all_to_all(output, mesh, split=0, join=1) if mesh else output)[None], None


AttentionInterface.register(IMPLEMENTATION, _pack_attention)
AttentionMaskInterface.register(IMPLEMENTATION, PackMask)
