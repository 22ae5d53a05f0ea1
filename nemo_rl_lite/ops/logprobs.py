"""The output head and log-softmax as one chunked step, so that no (tokens, vocabulary) tensor outlives a chunk."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 24  # 64 MiB of fp32 logits
MIN_CHUNK_ROWS = 256  # with fewer, reading the weight costs more than multiplying by it


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def _operand(tensor: Tensor) -> Tensor:
    """Only CUDA gives an fp32 product of bf16 operands; elsewhere they are widened, which gives the same."""
    return tensor if tensor.is_cuda else tensor.float()


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    logits = _product(hidden, weight.T)
    return transform.apply_(logits if bias is None else logits.add_(bias))


def _chunks(rows: int, vocabulary: int) -> list[slice]:
    size = max(MIN_CHUNK_ROWS, CHUNK_ELEMENTS // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        hidden, weight = _operand(hidden), _operand(weight)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in _chunks(len(hidden), len(weight)):
            logits = _logits(hidden[rows], weight, bias, transform)
            logprobs[rows] = logits.log_softmax(1).gather(1, targets[rows, None])[:, 0]
        return logprobs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        transform, dtype = ctx.transform, weight.dtype
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        hidden, weight = _operand(hidden), _operand(weight)
        for rows in _chunks(len(hidden), len(weight)):
            logits = _logits(hidden[rows], weight, bias, transform)
            # d logprob / d logits = onehot(target) - softmax
            d_logits, at_target = logits.softmax(1), targets[rows, None]
            d_logits.scatter_(1, at_target, d_logits.gather(1, at_target) - 1)
            d_logits.mul_(grads[0][rows, None] * -transform.scale)
            if transform.softcap is not None:
                d_logits.mul_(logits.div_(transform.softcap).square_().neg_().add_(1))
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[rows] = _product(d_logits, weight)
            if weight.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, hidden[rows])
            else:
                d_weight += _product(d_logits.T, hidden[rows])
        return d_hidden, d_weight.to(dtype), None if d_bias is None else d_bias.to(dtype), None, None


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The fp32 logprob of each row's target. Backward computes the logits again instead of keeping them."""
    return _TokenLogprobs.apply(hidden, weight, bias, targets, transform)
