"""The output head and log-softmax as one chunked step, so that no (tokens, vocabulary) tensor outlives its chunk."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.linear import matmul
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.ops.softmax import WHOLE, Softmax

CHUNK_ELEMENTS = 1 << 24  # 64 MiB of fp32 logits
GPU_CHUNK_ELEMENTS = 1 << 28  # larger, since each chunk reads and writes the weight's whole gradient
MIN_CHUNK_ROWS = 256  # of logits, one a token; with fewer, reading the weight costs more than the matmul


class TokenLogprobs(NamedTuple):
    """The logprobs of the scored tokens. Each field is (tokens,)."""

    logprobs: Tensor  # fp32, at the sampling temperature
    filtered: Tensor  # also after top-k and top-p, with the target token always kept
    missed: Tensor  # whether top-k or top-p would have dropped the target token

    def detach(self) -> "TokenLogprobs":
        return TokenLogprobs(self.logprobs.detach(), self.filtered.detach(), self.missed.detach())


class LogprobsWithEntropy(NamedTuple):
    logprobs: Tensor
    filtered: Tensor
    missed: Tensor
    entropy: Tensor  # of the whole distribution, at the sampling temperature


@dataclass(frozen=True)
class LogitTransform:
    """A model's transform of its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None
    rounded_to: torch.dtype = torch.float32  # another dtype only imitates a sampler's rounding

    def apply_(self, logits: Tensor) -> Tensor:
        """Transforms fp32 logits in place, and returns them."""
        if self.rounded_to != torch.float32:
            logits.copy_(logits.to(self.rounded_to))
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    """Computes the head's transformed logits: (tokens, vocabulary), in fp32."""
    logits = matmul(hidden, weight.T)
    if bias is not None:
        logits.add_(bias)
    return transform.apply_(logits)


def _chunks(tokens: int, vocabulary: int, elements: int) -> list[slice]:
    """Splits the tokens evenly into chunks of at most `elements` logits, or MIN_CHUNK_ROWS tokens if that is more."""
    max_tokens = max(MIN_CHUNK_ROWS, elements // vocabulary)
    count = math.ceil(tokens / max_tokens)
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


def head_chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Splits the tokens into the chunks whose logits the head computes at once."""
    elements = GPU_CHUNK_ELEMENTS if hidden.is_cuda else CHUNK_ELEMENTS
    return _chunks(len(hidden), len(weight), elements)


def _cutoffs(logits: Tensor, sampling: Sampling, softmax: Softmax) -> Tensor:
    """Computes `sampling.cutoffs` in small chunks on every device, since sorting takes ten times the logits' memory."""
    tokens, vocabulary = logits.shape
    chunks = _chunks(tokens, vocabulary * softmax.ranks, CHUNK_ELEMENTS)
    return torch.cat([sampling.cutoffs(softmax.candidates(logits[chunk], sampling.top_k)) for chunk in chunks])


def apply_temperature(logits: Tensor, sampling: Sampling) -> Tensor:
    return logits if sampling.temperature == 1 else logits / sampling.temperature


def softcap_derivative(logits: Tensor, softcap: float | None) -> Tensor | None:
    """Computes 1 - tanh^2 from logits that are already softcapped."""
    if softcap is None:
        return None
    tanh = logits / softcap
    return tanh.square_().neg_().add_(1)


def _entropy(logits: Tensor, softmax: Softmax) -> Tensor:
    logprobs = logits - softmax.log_normalizer(logits)[:, None]
    return -softmax.total(logprobs.exp().mul_(logprobs))


def _entropy_gradient(logits: Tensor, d_entropy: Tensor, softmax: Softmax) -> Tensor:
    """Computes d_entropy * -p * (log p + entropy)."""
    logprobs = logits - softmax.log_normalizer(logits)[:, None]
    probabilities = logprobs.exp()
    entropy = -softmax.total(probabilities * logprobs)
    return logprobs.add_(entropy[:, None]).mul_(probabilities).mul_(-d_entropy[:, None])


class HeadGradients:
    """Turns the logits' gradient, a chunk at a time, into those of the head's inputs. The weight's adds up in fp32."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, trains_weight: bool) -> None:
        self.weight = weight.to(hidden.dtype)
        self._hidden = hidden
        self._parameter_dtype = weight.dtype
        self._d_hidden = torch.empty_like(hidden)
        self._d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if trains_weight else None
        self._d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

    def add(self, chunk: slice, d_logits: Tensor, softcap_derivative: Tensor | None) -> None:
        if softcap_derivative is not None:
            d_logits.mul_(softcap_derivative)
        if self._d_bias is not None:
            self._d_bias += d_logits.sum(0)
        d_logits = d_logits.to(self.weight.dtype)
        self._d_hidden[chunk] = matmul(d_logits, self.weight)
        if self._d_weight is not None:
            matmul(d_logits.T, self._hidden[chunk], add_to=self._d_weight)

    def results(self) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the hidden states, the weight and the bias."""
        of_parameters = (self._d_weight, self._d_bias)
        return self._d_hidden, *(None if own is None else own.to(self._parameter_dtype) for own in of_parameters)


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
        softmax: Softmax,
        has_entropy: bool,
    ) -> tuple[Tensor, ...]:
        logprobs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        filtered = hidden.new_zeros(len(hidden), dtype=torch.float32)
        cutoffs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        entropy = hidden.new_zeros(len(hidden) if has_entropy else 0, dtype=torch.float32)
        missed = torch.zeros_like(targets, dtype=torch.bool)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.plain = []
        ctx.filtered = []
        weight = weight.to(hidden.dtype)

        for chunk in head_chunks(hidden, weight):
            logits = head_logits(hidden[chunk], weight, bias, transform)
            logits = apply_temperature(logits, sampling)
            chunk_targets = targets[chunk, None]
            if sampling.filters:
                cutoffs[chunk, None] = _cutoffs(logits, sampling, softmax)
                missed[chunk] = softmax.target_logits(logits, chunk_targets) < cutoffs[chunk]
                filtered_logits = softmax.filter(logits, cutoffs[chunk, None], chunk_targets)
                ctx.filtered.append(softmax.logprobs(filtered_logits, chunk_targets))
                filtered[chunk] = ctx.filtered[-1][0]
                del filtered_logits
            if has_entropy:
                entropy[chunk] = _entropy(logits, softmax)
            ctx.plain.append(softmax.logprobs(logits, chunk_targets))
            logprobs[chunk] = ctx.plain[-1][0]
            del logits  # or two chunks would be in memory at once

        ctx.transform = transform
        ctx.sampling = sampling
        ctx.cutoffs = cutoffs
        ctx.softmax = softmax
        ctx.has_entropy = has_entropy
        return logprobs, filtered, missed, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        d_logprobs, d_filtered, _, d_entropy = grads
        hidden, weight, bias, targets = ctx.saved_tensors
        transform = ctx.transform
        sampling = ctx.sampling
        softmax = ctx.softmax
        scale = transform.scale / sampling.temperature
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad[1])
        # If only the matmuls read d_logits, the kernel can write it in their dtype.
        only_matmuls_follow = not (sampling.filters or ctx.has_entropy) and transform.softcap is None and bias is None
        d_dtype = hidden.dtype if only_matmuls_follow else torch.float32

        for index, chunk in enumerate(head_chunks(hidden, weight)):
            logits = head_logits(hidden[chunk], gradients.weight, bias, transform)
            chunk_targets = targets[chunk, None]
            derivative = softcap_derivative(logits, transform.softcap)
            logits = apply_temperature(logits, sampling)
            others = []  # first, since `gradient` may overwrite the logits
            if sampling.filters:
                filtered = softmax.filter(logits, ctx.cutoffs[chunk, None], chunk_targets)
                d_own = d_filtered[chunk] * scale
                others.append(softmax.gradient(filtered, chunk_targets, ctx.filtered[index], d_own, d_dtype))
                del filtered
            if ctx.has_entropy:
                others.append(_entropy_gradient(logits, d_entropy[chunk] * scale, softmax))
            d_logits = softmax.gradient(logits, chunk_targets, ctx.plain[index], d_logprobs[chunk] * scale, d_dtype)
            while others:
                d_logits += others.pop()
            gradients.add(chunk, d_logits, derivative)
            del logits, d_logits, derivative  # or two chunks would be in memory at once
        return *gradients.results(), None, None, None, None, None


def _check_targets(targets: Tensor, tokens: int, vocabulary: int) -> None:
    """Raises IndexError unless each token has a target in the vocabulary. The CPU kernels check no bounds."""
    if targets.shape != (tokens,) or ((targets < 0) | (targets >= vocabulary)).any():
        raise IndexError(f"each token needs a target in the head's vocabulary of {vocabulary}")


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    sampling: Sampling = PLAIN,
    softmax: Softmax = WHOLE,
    with_entropy: bool = False,
) -> TokenLogprobs | LogprobsWithEntropy:
    """Computes the logprob of each token's target. Backward recomputes the logits instead of saving them.

    hidden: (tokens, hidden). weight: (vocabulary, hidden). bias: (vocabulary,). targets: (tokens,).
    A weight of higher precision is rounded to the dtype of `hidden` for the matmuls; its gradient is not.
    """
    if targets.is_cpu:  # on a GPU, the check would make the host wait
        _check_targets(targets, len(hidden), len(weight) * softmax.ranks)
    targets = targets.long().contiguous()
    outputs = _HeadFunction.apply(hidden, weight, bias, targets, transform, sampling, softmax, with_entropy)
    logprobs, filtered, missed, entropy = outputs
    if not sampling.filters:
        filtered = logprobs
    if with_entropy:
        return LogprobsWithEntropy(logprobs, filtered, missed, entropy)
    return TokenLogprobs(logprobs, filtered, missed)
