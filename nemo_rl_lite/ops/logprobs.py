"""The output head and log-softmax as one chunked step, so that no (tokens, vocabulary) tensor outlives a chunk."""

from ctypes import c_int
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, cuda
from nemo_rl_lite.ops.linear import matmul
from nemo_rl_lite.ops.sampling import PLAIN, Sampling

SOURCE = "logprobs.cu"
CHUNK_ELEMENTS = 1 << 25  # 128 MiB of fp32 logits
GPU_CHUNK_ELEMENTS = 1 << 28  # each chunk reads and writes the weight's whole gradient, so a GPU wants few
MIN_CHUNK_ROWS = 256  # with fewer, reading the weight costs more than multiplying by it


class TokenLogprobs(NamedTuple):
    """One value for each scored token."""

    logprobs: Tensor  # fp32, at the sampling temperature
    filtered: Tensor  # after top-k and top-p too, which always keep the token itself
    missed: Tensor  # whether they would have dropped it

    def detach(self) -> "TokenLogprobs":
        return TokenLogprobs(*(tensor.detach() for tensor in self))


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None
    rounded_to: torch.dtype = torch.float32  # another only to imitate a sampler

    def apply_(self, logits: Tensor) -> Tensor:
        if self.rounded_to != torch.float32:
            logits.copy_(logits.to(self.rounded_to))
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def _operand(tensor: Tensor) -> Tensor:
    """Only CUDA gives an fp32 product of bf16 operands; elsewhere they are widened, which gives the same."""
    return tensor if tensor.is_cuda else tensor.float()


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    logits = matmul(hidden, weight.T)
    return transform.apply_(logits if bias is None else logits.add_(bias))


def _chunks(rows: int, vocabulary: int, elements: int) -> list[slice]:
    count = -(-rows // max(MIN_CHUNK_ROWS, elements // vocabulary))
    return [slice(rows * chunk // count, rows * (chunk + 1) // count) for chunk in range(count)]


def _head_chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    return _chunks(len(hidden), len(weight), GPU_CHUNK_ELEMENTS if hidden.is_cuda else CHUNK_ELEMENTS)


def _cutoffs(logits: Tensor, sampling: Sampling) -> Tensor:
    """In small pieces on any device, since sorting takes ten times the logits' memory."""
    return torch.cat([sampling.cutoffs(logits[rows]) for rows in _chunks(len(logits), logits.shape[1], CHUNK_ELEMENTS)])


def _tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    return logits if sampling.temperature == 1 else logits / sampling.temperature


def _filtered(logits: Tensor, cutoffs: Tensor, at_target: Tensor) -> Tensor:
    return logits.masked_fill((logits < cutoffs).scatter_(1, at_target, False), -torch.inf)


def _target_logprobs(logits: Tensor, at_target: Tensor) -> Tensor:
    """May overwrite the logits."""
    logprobs = logits.new_empty(len(logits))
    if cuda.supports(logits):
        cuda.launch(SOURCE, "target_logprobs", len(logits), logits, at_target, logprobs, c_int(logits.shape[1]))
    elif cpu.supports(logits):
        cpu.call("target_logprobs", *logits.shape, logits, at_target, logprobs)
    else:
        return logits.log_softmax(1).gather(1, at_target)[:, 0]
    return logprobs


def _logit_gradient(
    logits: Tensor, at_target: Tensor, logprobs: Tensor, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    """upstream * (onehot(target) - softmax), given the targets' logprobs. May overwrite the logits."""
    if cuda.supports(logits):
        gradient, kernel = torch.empty_like(logits, dtype=dtype), cuda.kernel_name("logit_gradient", dtype)
        cuda.launch(
            SOURCE, kernel, len(logits), logits, at_target, logprobs, upstream, gradient, c_int(logits.shape[1])
        )
        return gradient
    if cpu.supports(logits):
        cpu.call("logit_gradient", *logits.shape, logits, at_target, upstream)
        return logits
    gradient = logits.softmax(1)
    return gradient.scatter_(1, at_target, gradient.gather(1, at_target) - 1).mul_(-upstream[:, None])


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        sampling: Sampling,
    ) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, filtered, cutoffs = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        missed = torch.zeros_like(targets, dtype=torch.bool)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform, ctx.sampling, ctx.cutoffs = transform, sampling, cutoffs
        hidden, weight = _operand(hidden), _operand(weight.to(hidden.dtype))
        for rows in _head_chunks(hidden, weight):
            logits, at_target = _tempered(_logits(hidden[rows], weight, bias, transform), sampling), targets[rows, None]
            if sampling.filters:
                cutoffs[rows, None] = _cutoffs(logits, sampling)
                missed[rows] = logits.gather(1, at_target)[:, 0] < cutoffs[rows]
                filtered[rows] = _target_logprobs(_filtered(logits, cutoffs[rows, None], at_target), at_target)
            logprobs[rows] = _target_logprobs(logits, at_target)
            del logits  # or two chunks would be held at once
        ctx.logprobs, ctx.filtered = logprobs.clone(), filtered.clone()  # a loss may change the results in place
        return logprobs, filtered, missed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        transform, sampling, dtype = ctx.transform, ctx.sampling, weight.dtype
        scale = transform.scale / sampling.temperature
        d_hidden = torch.empty_like(hidden)
        d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        hidden, weight = _operand(hidden), _operand(weight.to(hidden.dtype))
        goes_straight_to_products = not sampling.filters and transform.softcap is None and bias is None
        first_dtype = weight.dtype if goes_straight_to_products else torch.float32
        for rows in _head_chunks(hidden, weight):
            logits, at_target = _logits(hidden[rows], weight, bias, transform), targets[rows, None]
            slope = None if transform.softcap is None else (logits / transform.softcap).square_().neg_().add_(1)
            logits = _tempered(logits, sampling)
            kept = _filtered(logits, ctx.cutoffs[rows, None], at_target) if sampling.filters else None
            d_logits = _logit_gradient(logits, at_target, ctx.logprobs[rows], grads[0][rows] * scale, first_dtype)
            if kept is not None:
                d_logits += _logit_gradient(kept, at_target, ctx.filtered[rows], grads[1][rows] * scale, first_dtype)
            if slope is not None:
                d_logits.mul_(slope)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[rows] = matmul(d_logits, weight)
            if d_weight is not None:
                matmul(d_logits.T, hidden[rows], add_to=d_weight)
            del logits, d_logits, kept, slope
        return d_hidden, *(None if d is None else d.to(dtype) for d in (d_weight, d_bias)), None, None, None


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    sampling: Sampling = PLAIN,
) -> TokenLogprobs:
    """Computes the logprob of each token's target. Backward computes the logits again instead of keeping them.

    A wider weight is rounded to the dtype of `hidden` for the products, and gets its gradient unrounded.
    """
    if targets.is_cpu and (targets.shape != hidden.shape[:1] or ((targets < 0) | (targets >= len(weight))).any()):
        # The kernels would not notice.
        raise IndexError(f"each row needs a target among the head's {len(weight)} tokens")
    targets = targets.long().contiguous()
    logprobs, filtered, missed = _HeadFunction.apply(hidden, weight, bias, targets, transform, sampling)
    return TokenLogprobs(logprobs, filtered if sampling.filters else logprobs, missed)
