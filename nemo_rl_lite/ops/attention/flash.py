"""Attention over a pack through torch's variable-length FlashAttention.

The kernel needs each sequence's keys to be contiguous, so a shared prompt's keys and values are copied. They are copied
for one `FlashCall` at a time, and again in backward, so no copy is saved.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention import by_blocks
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.attention.sinks import include_sinks, sinks_gradient
from nemo_rl_lite.utils.compat.torch_ops import flash_attention_backward, flash_attention_forward
from nemo_rl_lite.utils.errors import summarize

_TOLERANCE = 0.03  # of the start-up check, relative to a tensor's norm


def takes_width(width: int) -> bool:
    """Returns whether FlashAttention supports a head_dim of `width`."""
    return width % 8 == 0 and width <= 256


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)  # `cat` would copy a single part too


class _Flash(torch.autograd.Function):
    """The copied keys and values are left unnamed, so that they are freed before the next call's are made."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, contexts: Contexts, scale: float
    ) -> Tensor:
        outputs = []
        logsumexps = []
        for call in contexts.runs:
            output, logsumexp = flash_attention_forward(
                q[call.queries],
                k.index_select(0, call.key_indices),
                v.index_select(0, call.key_indices),
                call.seqlens,
                scale,
                contexts.window,
            )
            if sinks is not None:
                logsumexp = include_sinks(output, logsumexp.T, sinks).T.contiguous()
            outputs.append(output)
            logsumexps.append(logsumexp)
        output = _concatenate(outputs)
        ctx.contexts = contexts
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, sinks, output, *logsumexps)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, *logsumexps = ctx.saved_tensors
        d_output = grads[0].contiguous()
        dk, dv = k.new_zeros(2, *k.shape, dtype=torch.float32)
        dq_parts = []
        for call, logsumexp in zip(ctx.contexts.runs, logsumexps, strict=True):
            dq, dk_of_copies, dv_of_copies = flash_attention_backward(
                d_output[call.queries],
                q[call.queries],
                k.index_select(0, call.key_indices),
                v.index_select(0, call.key_indices),
                output[call.queries],
                logsumexp,
                call.seqlens,
                ctx.scale,
                ctx.contexts.window,
            )
            dq_parts.append(dq)
            dk.index_add_(0, call.key_indices, dk_of_copies.float())
            dv.index_add_(0, call.key_indices, dv_of_copies.float())
        d_sinks = None if sinks is None else sinks_gradient(d_output, output, torch.cat(logsumexps, 1).T, sinks)
        return _concatenate(dq_parts), dk.to(k.dtype), dv.to(v.dtype), d_sinks, None, None


def flash(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, sinks: Tensor | None = None) -> Tensor:
    """Computes attention with FlashAttention. `contexts` must have no rule.

    q: (queries, heads, head_dim). k, v: (tokens, kv_heads, head_dim). sinks: (heads,). Returns q's shape.
    """
    return _Flash.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, contexts, scale)


def _output_and_gradients(attend: Callable[..., Tensor], noise: Tensor, contexts: Contexts) -> list[Tensor]:
    """Runs forward and backward with one KV head. `noise` stacks q, k, v and the output's gradient."""
    q = noise[0].clone().requires_grad_()
    k = noise[1, :, :1].clone().requires_grad_()
    v = noise[2, :, :1].clone().requires_grad_()
    scale = 0.5 * q.shape[2] ** -0.5
    output = attend(q, k, v, contexts, scale)
    gradients = torch.autograd.grad(output, (q, k, v), noise[3])
    return [tensor.float() for tensor in (output.detach(), *gradients)]


@torch.enable_grad()
def flash_obstacle(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Tries `flash` on a small pack with a head_dim of `width`. Returns why it cannot be used, or None.

    Its output and gradients must match `by_blocks`'. This runs autograd, so never call it in a model's forward pass.
    """
    segments = [Segment(9, None), Segment(140, 0), Segment(3, 1), Segment(21, 1), Segment(1, None)]
    tokens = sum(segment.length for segment in segments)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4, tokens, 2, width, generator=generator).to(device, dtype)
    for window in (None, 5):
        contexts = Contexts(segments, device, window)
        try:
            results = _output_and_gradients(flash, noise, contexts)
            expectations = _output_and_gradients(by_blocks, noise, contexts)
        except Exception as error:  # torch refuses a GPU, a head_dim or an option with errors of many types
            return f"FlashAttention failed: {summarize(error)}"
        for result, expected in zip(results, expectations, strict=True):
            is_close = (result - expected).norm() < _TOLERANCE * expected.norm()  # false for NaN
            if not is_close:
                return "FlashAttention disagrees with them"
    return None
