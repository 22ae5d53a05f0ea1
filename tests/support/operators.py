"""Inputs and oracles for the operators, shared by the CPU and GPU tests."""

import torch

ATTENTION_SCALE = 0.3


def noise(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def both_ways(function, inputs, dtype=torch.float32, device="cpu"):
    """Returns the function's result and each input's gradient, on the CPU."""
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    result = function(*leaves)
    upstream = noise(result.shape)[0].flip(0).to(device, result.dtype)
    return [tensor.cpu() for tensor in (result.detach(), *torch.autograd.grad(result, leaves, upstream))]


def assert_near(got, want, tolerance=3e-6):
    for one, exact in zip(got, want, strict=True):
        assert (one - exact).abs().max() <= tolerance * exact.abs().max().clamp(min=1)


def plain_attention(segments, window, softcap, q, k, v):
    """With one mask over the whole pack."""
    visible, start, last_rows = torch.zeros(len(q), len(q), dtype=torch.bool), 0, []
    for length, parent in segments:
        rows = slice(start, start := start + length)
        visible[rows] = False if parent is None else visible[last_rows[parent]]
        visible[rows, rows] = torch.ones(length, length, dtype=torch.bool).tril()
        last_rows.append(start - 1)
    if window:
        visible &= visible.flip(1).cumsum(1).flip(1) <= window
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * ATTENTION_SCALE
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)
