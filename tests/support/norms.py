"""Inputs and an fp64 oracle for RMSNorm, shared by the CPU and GPU tests."""

import torch

STYLES = {"llama": (False, True), "olmo": (False, False), "gemma": (True, False)}  # unit_offset, round_first
# One element, ragged and unaligned rows, part of a warp, several warps, past the lanes, and three levels of tiles.
SHAPES = [(1, 1), (3, 7), (70, 8), (5, 33), (37, 128), (9, 300), (33, 576), (2, 2048), (3, 2051), (2, 7168), (1100, 12)]
EPS = 1e-5


def norm_inputs(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, dy = torch.randn(2, *shape, generator=generator)
    x = x * torch.logspace(-2, 2, shape[0])[:, None]
    return x.to(dtype), torch.randn(shape[1], generator=generator).to(dtype), dy.to(dtype)


def assert_near_fp64(results, x, weight, dy, unit_offset):
    """Checks (y, dx, dw) to a few roundings of the terms that each is summed from."""
    unit = torch.finfo(x.dtype).eps * (8 if x.dtype == torch.float32 else 2)
    floor = torch.finfo(x.dtype).tiny
    x, weight, dy = x.double().requires_grad_(), weight.double().requires_grad_(), dy.double()
    rstd, scale = (x.square().mean(-1, keepdim=True) + EPS).rsqrt(), weight + unit_offset
    y = x * rstd * scale
    expected = (y, *torch.autograd.grad(y, (x, weight), dy))
    sizes = y.abs(), (dy * scale * rstd).abs().amax(-1, keepdim=True), (dy * x * rstd).abs().sum(0)
    for got, want, size in zip(results, expected, sizes, strict=True):
        assert ((got.double() - want).abs() <= unit * size + floor).all()


def assert_same_bits(got, want):
    """Stricter than torch.equal: it tells -0 from +0."""
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        assert torch.equal(a.cpu().contiguous().view(torch.uint8), b.cpu().contiguous().view(torch.uint8))
