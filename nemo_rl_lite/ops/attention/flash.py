"""Attention over a pack through torch's variable-length FlashAttention. Tensors are (rows, heads, width).

The kernel wants each sequence's keys side by side, so a shared prompt's are copied. They are copied a run at a time,
and again in backward, so no copy is kept. `varlen_attn` would keep them, which is why its operators are called here.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention import by_blocks
from nemo_rl_lite.ops.attention.contexts import Contexts, Run
from nemo_rl_lite.utils.errors import summarize


def takes_width(width: int) -> bool:
    return width % 8 == 0 and width <= 256


def _keys_and_values(run: Run, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return k.index_select(0, run.key_rows), v.index_select(0, run.key_rows)


def _layout(run: Run, contexts: Contexts) -> tuple[Any, ...]:
    dropout, is_causal = 0.0, contexts.window is None  # either mask is aligned to a sequence's last key
    return run.query_ends, run.key_ends, run.most_queries, run.most_keys, dropout, is_causal


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float) -> Tensor:
        ctx.contexts = contexts
        ctx.options = {"scale": scale, "window_size_left": (contexts.window or 0) - 1, "window_size_right": 0}
        outputs, logsumexps = [], []
        for run in contexts.runs:
            output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
                q[run.queries], *_keys_and_values(run, k, v), *_layout(run, contexts), False, **ctx.options
            )
            outputs.append(output)
            logsumexps.append(logsumexp)
        output = _joined(outputs)
        ctx.save_for_backward(q, k, v, output, *logsumexps)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, *logsumexps = ctx.saved_tensors
        dy = grads[0].contiguous()
        dropout_state = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # never read
        dk, dv = k.new_zeros(2, *k.shape, dtype=torch.float32)
        dqs = []
        for run, logsumexp in zip(ctx.contexts.runs, logsumexps, strict=True):
            tensors = dy[run.queries], q[run.queries], *_keys_and_values(run, k, v), output[run.queries], logsumexp
            dq, dk_of_copies, dv_of_copies = torch.ops.aten._flash_attention_backward(
                *tensors, *_layout(run, ctx.contexts), *dropout_state, **ctx.options
            )
            dqs.append(dq)
            dk.index_add_(0, run.key_rows, dk_of_copies.float())
            dv.index_add_(0, run.key_rows, dv_of_copies.float())
        return _joined(dqs), dk.to(k.dtype), dv.to(v.dtype), None, None


def flash(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float) -> Tensor:
    """For contexts with no rule. Keys may have fewer heads than queries."""
    return _Flash.apply(q.contiguous(), k.contiguous(), v.contiguous(), contexts, scale)


@torch.enable_grad()
def flash_obstacle(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Why `flash` cannot be used, if it fails or its result or gradients differ from `by_blocks`' on a small pack.

    It runs autograd, so it must not be called within a model's forward pass.
    """
    segments = [Segment(9, None), Segment(140, 0), Segment(3, 1), Segment(21, 1), Segment(1, None)]
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4, sum(length for length, _ in segments), 2, width, generator=generator).to(device, dtype)

    def results(attend: Any, window: int | None) -> list[Tensor]:
        inputs = [tensor.clone().requires_grad_() for tensor in (noise[0], *noise[1:3, :, :1])]
        output = attend(*inputs, Contexts(segments, device, window), 0.5 * width**-0.5)
        return [tensor.float() for tensor in (output.detach(), *torch.autograd.grad(output, inputs, noise[3]))]

    for window in (None, 5):
        try:
            pairs = zip(results(flash, window), results(by_blocks, window), strict=True)
        except Exception as error:  # torch refuses a card, a width or an option with errors of many kinds
            return f"FlashAttention failed: {summarize(error)}"
        if not all((got - want).norm() < 0.03 * want.norm() for got, want in pairs):
            return "FlashAttention disagrees with them"
    return None
