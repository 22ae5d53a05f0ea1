"""The gated delta rule and Mamba 2's scan in PyTorch, in fp32. Both are linear attention with a decaying state S:

    Mamba 2       S = exp(g) S + k (beta v)'                      with C, B, x and dt for q, k, v and beta
    delta rule    S = exp(g) S + k (beta (v - exp(g) S' k))'      which first takes out what S holds for k

A token's output is S' q. Within a chunk that is a masked attention, so only the chunks follow one another.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.recurrence.tree import CHUNK

_NEGLIGIBLE = -40.0  # a log decay. Smaller factors would make denormal numbers, which are slow on a CPU


def _in_chunks(x: Tensor) -> Tensor:
    """Reshapes (batch, tokens, heads, width) to fp32 (chunks, batch * heads, chunk size, width)."""
    x = x.unflatten(1, (-1, min(CHUNK, x.shape[1])))
    x = x.permute(1, 0, 3, 2, 4).to(torch.float32, memory_format=torch.contiguous_format)
    return x.contiguous().flatten(1, 2)


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_NEGLIGIBLE).exp()


def _scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, is_delta_rule: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs in fp32, and the last state: (batch, heads, key width, value width)."""
    batch, _, heads = g.shape
    q, k, v, g, beta = map(_in_chunks, (q, k, v, g[..., None], beta[..., None]))
    size = g.shape[2]
    # decay[i, j] is from token j to token i. Each is summed apart, since a difference of two sums would cancel.
    decay = _exp(g.expand(-1, -1, -1, size).tril(-1).cumsum(2)).tril()
    from_start = _exp(g.cumsum(2))
    scores = (q @ k.mT) * decay
    q = q * from_start
    k_at_end = k * decay[:, :, -1, :, None]

    # What a chunk writes to the state is `values - erasers @ state`.
    erasers: list[Tensor] = []
    if is_delta_rule:
        overlaps = (k @ k.mT) * decay * beta
        identity = torch.eye(size, device=k.device).expand_as(overlaps)
        mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
        values = mixing @ v
        erasers = list(((mixing * from_start.mT) @ k).unbind())
    else:
        values = v * beta

    state = v.new_zeros(batch * heads, k.shape[3], v.shape[3]) if state is None else state.flatten(0, 1)
    outputs = []
    # Unlike indexing, unbinding gives a backward pass that is linear in the number of chunks.
    chunks = zip(*(x.unbind() for x in (q, k_at_end, values, scores, from_start[:, :, -1:])), strict=True)
    for index, (queries, keys, written, weights, kept) in enumerate(chunks):
        if erasers:
            written = torch.baddbmm(written, erasers[index], state, alpha=-1)
        outputs.append(torch.baddbmm(weights @ written, queries, state).unflatten(0, (batch, heads)).transpose(1, 2))
        state = torch.baddbmm(state * kept, keys.mT, written)
    return torch.cat(outputs, 1), state.unflatten(0, (batch, heads))


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Normalizes q and k, and runs the gated delta rule. The tokens are whole chunks, or fewer than one."""
    q, k, v, g, beta = inputs
    output, state = _scan(_unit(q) * q.shape[3] ** -0.5, _unit(k), v, g, beta, state, is_delta_rule=True)
    return output.to(v.dtype), state


def mamba2(inputs: Sequence[Tensor], a: Tensor, d: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs Mamba 2's scan. The tokens are whole chunks, or fewer than one."""
    x, dt, b, c = inputs
    b, c = (shared.float().repeat_interleave(x.shape[2] // shared.shape[2], dim=2) for shared in (b, c))
    output, state = _scan(c, b, x, a * dt, dt, state, is_delta_rule=False)
    return torch.addcmul(output, x, d[:, None]).to(x.dtype), state


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a causal depthwise convolution and SiLU. x: (1, channels, tokens). weight: (channels, width)."""
    channels, width = weight.shape
    y = F.conv1d(x, weight[:, None], bias, padding=width - 1, groups=channels)
    return F.silu(y[:, :, : x.shape[2]])
