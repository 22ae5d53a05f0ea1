"""Inputs and oracles for the FP8 operators, shared by the CPU and GPU tests."""

import torch

from nemo_rl_lite.ops.fp8 import FORWARD, fp8_linear
from nemo_rl_lite.ops.norm_fp8 import layer_norm_fp8, rms_norm_fp8
from tests.support.norms import EPS, STYLES, assert_same_bits

NORMS = [*STYLES, "layer", "layer without bias"]
SCALE = torch.tensor([0.0, 256.0])[1]  # unaligned, and large enough that some of a norm's results saturate

# Leading shape, input features, output features: aligned, ragged in each size, one vector, and no rows.
LINEAR_SHAPES = [((32,), 48, 16), ((3, 7), 33, 5), ((5,), 16, 32), ((16,), 1, 1), ((), 20, 17), ((0,), 16, 16)]


def every_bf16():
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def fp8_values(dtype):
    """The format's finite non-negative values in fp64, ascending, so that each one's index is its code."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()]


def near_ties():
    """Each midpoint of two E4M3 values with the fp32 values on either side of it, in both signs."""
    values = fp8_values(FORWARD).float()
    ties = (values[1:] + values[:-1]) / 2
    near = torch.cat([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    return torch.cat([near, -near])


def nearest(x, dtype):
    """Rounds to the format by a search in fp64, without torch's cast. x holds no NaN."""
    values, size = fp8_values(dtype), x.double().abs().contiguous()
    ties = (values[1:] + values[:-1]) / 2
    low, high = torch.searchsorted(ties, size), torch.searchsorted(ties, size, right=True)
    return values[torch.where(low % 2 == 0, low, high)].copysign(x.double())


def assert_same_results(got, want):
    """The same shapes and bits, but for a NaN's sign and payload, which differ from one processor to another."""
    for a, b in zip(got, want, strict=True):
        a, b = a.detach().cpu(), b.detach().cpu()
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.flatten(), b.flatten()
        is_nan = b.float().isnan()
        assert torch.equal(a.float().isnan(), is_nan)
        assert_same_bits(*([t.contiguous().view(torch.uint8).view(-1, t.itemsize)[~is_nan]] for t in (a, b)))


def linear_inputs(shape, dtype):
    """Returns x, weight, bias, dy, and scales that differ from each other and lie unaligned in a table."""
    (leading, inputs, outputs), generator = shape, torch.Generator().manual_seed(0)
    sizes, spreads = [(*leading, inputs), (outputs, inputs), (outputs,), (*leading, outputs)], [1.0, 0.1, 1.0, 1e-3]
    tensors = [(torch.randn(size, generator=generator) * k).to(dtype) for size, k in zip(sizes, spreads, strict=True)]
    return *tensors, torch.tensor([0.0, 2.0**6, 2.0**9, 2.0**22])[1:]


def run_linear(x, weight, bias, dy, scales, **options):
    """Returns y, dx, dw and, with a bias, db; and what was recorded."""
    x, weight, bias = (None if t is None else t.detach().requires_grad_() for t in (x, weight, bias))
    records = []
    y = fp8_linear(x, weight, bias, scales, lambda *three: records.append(three), **options)
    return (y.detach(), *torch.autograd.grad(y, [t for t in (x, weight, bias) if t is not None], dy)), records


def extreme_rows(hidden, dtype):
    """Rows of zeros, subnormals and constants, and rows whose squares, sum or distance from the mean overflow."""
    limits, signs = torch.finfo(dtype), torch.ones(3, hidden, dtype=torch.float64)
    signs[1, hidden // 2 :], signs[2, 1:] = -1, -1
    sizes = 0.0, limits.tiny / 4, 3.0, limits.max**0.75, limits.max
    return torch.cat([signs * size for size in sizes]).to(dtype)


def call_norm(norm, x, weight, bias, scale):
    if norm in STYLES:
        return rms_norm_fp8(x, weight, EPS, scale, unit_offset=STYLES[norm][0], round_first=STYLES[norm][1])
    return layer_norm_fp8(x, weight, bias if norm == "layer" else None, EPS, scale)


def run_norm(norm, x, weight, dy):
    """Returns y, dx, dw and, with a bias, db; and the cast. The bias is the weight, rolled."""
    leaves = [t.detach().requires_grad_() for t in (x, weight, weight.roll(3))]
    y, quantized = call_norm(norm, *leaves, SCALE.to(x.device))
    return (y.detach(), *torch.autograd.grad(y, leaves if norm == "layer" else leaves[:2], dy)), quantized
