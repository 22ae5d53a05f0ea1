"""Recurrent layers the plain way: a token at a time, in the inputs' dtype."""

import torch
import torch.nn.functional as F

from nemo_rl_lite.ops import recurrence
from tests.support.operators import noise


def plain_delta_rule(q, k, v, g, beta, state=None):
    """One sequence. The state is (heads, key width, value width)."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = v.new_zeros(*k.shape[1:], v.shape[2]) if state is None else state
    outputs = []
    for query, key, value, decay, rate in zip(q * q.shape[2] ** -0.5, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        error = value - (state * key[..., None]).sum(1)
        state = state + key[..., None] * (rate[:, None] * error)[:, None]
        outputs.append((state * query[..., None]).sum(1))
    return torch.stack(outputs), state


def plain_mamba2(x, dt, b, c, a, d, state=None):
    """One sequence. The state is (heads, width, state size)."""
    b, c = (shared.repeat_interleave(x.shape[1] // shared.shape[1], dim=1) for shared in (b, c))
    state = x.new_zeros(*x.shape[1:], b.shape[2]) if state is None else state
    outputs = []
    for value, step, write, read in zip(x, dt, b, c, strict=True):
        state = state * (step * a).exp()[:, None, None] + (step[:, None] * value)[..., None] * write[:, None]
        outputs.append((state * read[:, None]).sum(2))
    return torch.stack(outputs) + d[:, None] * x, state


def plain_convolution(x, weight, bias):
    """One sequence, as (tokens, channels)."""
    windows = F.pad(x, (0, 0, weight.shape[1] - 1, 0)).unfold(0, weight.shape[1], 1)
    return F.silu((windows * weight).sum(2) + (0 if bias is None else bias))


def by_sequence(segments, function, *inputs):
    """Runs each segment anew from the first token of its sequence."""
    paths, outputs, start = {None: []}, [], 0
    for index, (length, parent) in enumerate(segments):
        paths[index] = [*paths[parent], *range(start, start + length)]
        outputs.append(function(*(x[paths[index]] for x in inputs))[-length:])
        start += length
    return torch.cat(outputs)


def cases(segments):
    """Maps each operator's name to its inputs, ours as a function of a tree and those, and the plain one.

    The decays are slow, so that a state lasts across segments.
    """
    tokens = sum(segment.length for segment in segments)
    q, k, v, g, beta, b, c = noise(
        *((tokens, *shape) for shape in [(4, 16), (4, 16), (4, 8), (4,), (4,), (2, 16), (2, 16)])
    )
    a, d, weight, bias = noise((4,), (4,), (64, 4), (64,))

    def plain_scan(scan, *inputs, **weights):
        return by_sequence(segments, lambda *own: scan(*own, **weights)[0], *inputs)

    return {
        "delta rule": (
            [q, k, v, -0.05 * g.abs(), beta.sigmoid()],
            lambda tree, q, k, v, g, beta: recurrence.delta_rule(tree, q, k, v, g.float(), beta),
            lambda *inputs: plain_scan(plain_delta_rule, *inputs),
        ),
        "mamba 2": (
            [v, 0.1 * g.abs(), -a.abs(), b, c, d],
            lambda tree, x, dt, a, *others: recurrence.mamba2(tree, x, dt.float(), a.float(), *others, chunk_size=128),
            lambda x, dt, a, b, c, d: plain_scan(plain_mamba2, x, dt, b, c, a=a, d=d),
        ),
        "convolution": (
            [q.flatten(1), weight, bias],
            recurrence.convolution,
            lambda x, *weights: by_sequence(segments, lambda own: plain_convolution(own, *weights), x),
        ),
    }
