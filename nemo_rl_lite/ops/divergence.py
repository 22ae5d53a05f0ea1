"""The KL divergence between a student's head and a teacher's, in chunks. Backward recomputes both heads' logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.logprobs import HeadGradients, LogitTransform, head_chunks, head_logits, softcap_derivative
from nemo_rl_lite.ops.softmax import DROPPED, WHOLE, Softmax


class Divergence(NamedTuple):
    """`forward_weight * KL(teacher || student) + (1 - forward_weight) * KL(student || teacher)`."""

    forward_weight: float
    top_k: int | None = None  # all but the teacher's k likeliest tokens then count as one outcome


class Teacher(NamedTuple):
    """A teacher's final hidden states, and the rows of its head that match the student's."""

    hidden: Tensor  # (tokens, the teacher's features)
    weight: Tensor  # (vocabulary, the teacher's features), in the dtype of `hidden`
    bias: Tensor | None
    transform: LogitTransform
    shared_tokens: int  # the later rows only pad one of the two heads, and are left out of both


def _log_softmax_(logits: Tensor, shared_tokens: int, softmax: Softmax) -> Tensor:
    logits[:, shared_tokens:] = DROPPED
    return logits.sub_(softmax.log_normalizer(logits)[:, None])


def _log_ratios(student: Tensor, teacher: Teacher, chunk: slice, top_k: int | None, softmax: Softmax) -> Tensor:
    """Returns the student's logprobs minus the teacher's. Outside the top k, each token has that of them all."""
    logits = head_logits(teacher.hidden[chunk], teacher.weight, teacher.bias, teacher.transform)
    theirs = _log_softmax_(logits, teacher.shared_tokens, softmax)
    if top_k is None or top_k >= theirs.shape[1] * softmax.ranks:
        return theirs.neg_().add_(student)
    is_top = theirs >= softmax.largest(theirs, top_k)[0][:, -1:]
    our_rest, their_rest = (softmax.log_normalizer(own.masked_fill(is_top, DROPPED)) for own in (student, theirs))
    return torch.where(is_top, theirs.neg_().add_(student), (our_rest - their_rest)[:, None])


class _DivergenceFunction(torch.autograd.Function):
    """With p the student's probabilities, r the log-ratios and q = p / exp(r), the KLs are -sum(q r) and sum(p r)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        teacher: Teacher,
        divergence: Divergence,
        softmax: Softmax,
    ) -> Tensor:
        forward = hidden.new_zeros(len(hidden), dtype=torch.float32)
        reverse = torch.zeros_like(forward)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.settings = (transform, teacher, divergence, softmax)
        ctx.reverse = reverse
        weight = weight.to(hidden.dtype)
        for chunk in head_chunks(hidden, weight):
            logits = head_logits(hidden[chunk], weight, bias, transform)
            logprobs = _log_softmax_(logits, teacher.shared_tokens, softmax)
            ratios = _log_ratios(logprobs, teacher, chunk, divergence.top_k, softmax)
            if divergence.forward_weight > 0:
                forward[chunk] = -softmax.total((logprobs - ratios).exp_().mul_(ratios))
            if divergence.forward_weight < 1:
                reverse[chunk] = softmax.total(logprobs.exp_().mul_(ratios))
            del logits, logprobs, ratios  # or two chunks would be in memory at once
        return divergence.forward_weight * forward + (1 - divergence.forward_weight) * reverse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        transform, teacher, divergence, softmax = ctx.settings
        share = divergence.forward_weight
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad[1])
        for chunk in head_chunks(hidden, weight):
            logits = head_logits(hidden[chunk], gradients.weight, bias, transform)
            derivative = softcap_derivative(logits, transform.softcap)
            logprobs = _log_softmax_(logits, teacher.shared_tokens, softmax)
            ratios = _log_ratios(logprobs, teacher, chunk, divergence.top_k, softmax)
            # The forward KL's gradient is p - q, and the reverse KL's is p (r - KL).
            theirs = (logprobs - ratios).exp_() if share > 0 else None
            ours = logprobs.exp_()
            d_logits = ratios.sub_(ctx.reverse[chunk, None]).mul_(ours).mul_(1 - share)
            if theirs is not None:
                d_logits.add_(ours.sub_(theirs), alpha=share)
            gradients.add(chunk, d_logits.mul_(grads[0][chunk, None] * transform.scale), derivative)
            del logits, logprobs, ratios, ours, theirs, d_logits, derivative
        return *gradients.results(), None, None, None, None


def token_divergences(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    teacher: Teacher,
    divergence: Divergence,
    softmax: Softmax = WHOLE,
) -> Tensor:
    """Returns each token's divergence, in fp32. It and its gradient are exactly 0 where the logits are equal."""
    return _DivergenceFunction.apply(hidden, weight, bias, transform, teacher, divergence, softmax)
