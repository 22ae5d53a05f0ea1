import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.ops.fp8 import FORWARD, GRADIENT, fp8_linear, quantize
from tests.support.fp8_ops import (
    LINEAR_SHAPES,
    assert_same_results,
    every_bf16,
    linear_inputs,
    near_ties,
    nearest,
    run_linear,
)

DTYPES = [torch.float32, torch.bfloat16]
RAGGED = LINEAR_SHAPES[1]


def ignore(*_):
    pass


@pytest.mark.parametrize("dtype", [FORWARD, GRADIENT], ids=str)
@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**7, 2.0**60])
@pytest.mark.parametrize("x", [every_bf16(), near_ties()], ids=["every bf16", "near ties"])
def test_quantize_rounds_saturates_and_counts_as_fp64_does(x, scale, dtype):
    x = x[~x.isnan()]
    before = x.clone()
    data, amax, saturated, underflowed = quantize(x, torch.tensor(scale), dtype)
    expected = nearest(x.double() * scale, dtype)
    assert data.dtype == dtype
    assert_same_results([data.double(), amax, x], [expected, x.double().abs().max().float(), before])
    assert saturated == ((x.double() * scale).abs() > torch.finfo(dtype).max).sum()
    assert underflowed == ((x != 0) & (expected == 0)).sum()


@pytest.mark.parametrize("dtype", [FORWARD, GRADIENT], ids=str)
def test_a_nan_stays_one_and_is_in_neither_count(dtype):
    data, amax, *counts = quantize(torch.tensor([torch.nan, -torch.inf, 1.0]), torch.tensor(2.0), dtype)
    assert_same_results([data.float()], [torch.tensor([torch.nan, -torch.finfo(dtype).max, 2.0])])
    assert amax.isnan()
    assert counts == [1, 0]


def test_an_empty_tensor_has_an_amax_of_zero():
    data, *findings = quantize(torch.ones(0, 3), torch.tensor(1.0), FORWARD)
    assert data.shape == (0, 3)
    assert_same_results(findings, [torch.tensor(0.0), torch.tensor(0), torch.tensor(0)])


def test_nothing_waits_for_the_device():
    """A meta tensor has no values, so reading one raises."""
    results, _ = run_linear(*(t.to("meta") for t in linear_inputs(RAGGED, torch.bfloat16)))
    assert all(result.is_meta for result in results)


def assert_near_dequantized(results, x, weight, bias, dy, scales):
    """To one rounding of the result, and fp32 roundings of the terms that it is summed from."""
    unit, formats = torch.finfo(x.dtype).eps, (FORWARD, FORWARD, GRADIENT)
    rounded = [nearest(t.double() * s, f) / s for t, s, f in zip((x, weight, dy), scales, formats, strict=True)]

    def matmuls(x8, weight8, dy8, bias, dy):
        rows, dy_rows = x8.reshape(-1, x8.shape[-1]), dy8.reshape(-1, dy8.shape[-1])
        return x8 @ weight8.T + bias, dy8 @ weight8, dy_rows.T @ rows, dy.reshape(dy_rows.shape).sum(0)

    terms = *rounded, bias.double(), dy.double()
    for got, want, size in zip(results, matmuls(*terms), matmuls(*(t.abs() for t in terms)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, x.dtype)
        assert ((got.double() - want).abs() <= unit * want.abs() + 1e-6 * size).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", LINEAR_SHAPES, ids=str)
def test_all_three_matmuls_are_those_of_the_dequantized_operands(shape, dtype):
    inputs = linear_inputs(shape, dtype)
    assert_near_dequantized(run_linear(*inputs)[0], *inputs)


def test_a_misplaced_scale_would_be_noticed():
    *tensors, scales = linear_inputs(RAGGED, torch.float32)
    with pytest.raises(AssertionError):
        assert_near_dequantized(run_linear(*tensors, scales[[1, 0, 2]])[0], *tensors, scales)


@pytest.fixture
def matmuls(monkeypatch):
    """The operands' dtypes in each call of torch._scaled_mm, which here refuses whatever CUDA refuses."""
    calls, real = [], torch._scaled_mm

    def strict(a, b, scale_a, scale_b, *, bias, out_dtype):
        assert (a.stride(), b.stride()) == ((a.shape[1], 1), (1, b.shape[0]))
        assert len(a) > 0
        assert all(size and size % 16 == 0 for size in b.shape)
        assert all(t.data_ptr() % 16 == 0 for t in (a, b, scale_a, scale_b, bias) if t is not None)
        assert bias is None or bias.dtype == out_dtype == torch.bfloat16
        calls.append((a.dtype, b.dtype))
        return real(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", strict)
    return calls


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", LINEAR_SHAPES, ids=str)
def test_the_matmuls_are_ones_that_cuda_takes(matmuls, shape, dtype):
    run_linear(*linear_inputs(shape, dtype))
    assert matmuls == [(FORWARD, FORWARD), (GRADIENT, FORWARD), (GRADIENT, FORWARD)]


@pytest.mark.parametrize(("trained", "count"), [(0, 2), (1, 2), (2, 1)], ids=["x", "weight", "bias"])
def test_a_frozen_operand_costs_no_matmul_and_is_still_recorded(matmuls, trained, count):
    *operands, dy, scales = linear_inputs(RAGGED, torch.float32)
    operands[trained].requires_grad_()
    records = []
    fp8_linear(*operands, scales, lambda *three: records.append(three)).backward(dy)
    assert (len(matmuls), len(records)) == (count, 1)
    assert torch.equal(operands[trained].grad, run_linear(*operands, dy, scales)[0][1 + trained])


@pytest.mark.parametrize("recompute", [False, True])
def test_only_backward_records_and_only_once(recompute):
    x, weight, bias, dy, scales = linear_inputs(RAGGED, torch.bfloat16)
    records = []

    def layer(x):
        return fp8_linear(x, weight, bias, scales, lambda *three: records.append(three))

    y = checkpoint(layer, x.requires_grad_(), use_reentrant=False) if recompute else layer(x.requires_grad_())
    assert records == []
    y.backward(dy)
    (recorded,) = records
    for got, *arguments in zip(recorded, (x, weight, dy), scales, (FORWARD, FORWARD, GRADIENT), strict=True):
        assert_same_results(got, quantize(*arguments))
    assert_same_results([y, x.grad], run_linear(x, weight, bias, dy, scales)[0][:2])


def test_backward_keeps_one_byte_an_element_where_hooks_can_reach_it():
    x, weight, bias, _, scales = linear_inputs(RAGGED, torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, ignore):
        y = fp8_linear(x.requires_grad_(), weight.requires_grad_(), bias, scales, ignore)
    assert [(t.dtype, t.shape) for t in saved if t.numel() > 3] == [(FORWARD, x.shape), (FORWARD, weight.shape)]
    assert vars(y.grad_fn) == {"record": ignore}


def test_the_output_and_the_scales_may_be_changed_in_place_before_backward():
    x, weight, bias, dy, scales = linear_inputs(RAGGED, torch.float32)
    expected, _ = run_linear(x, weight, bias, dy, scales)
    y = fp8_linear(x.requires_grad_(), weight, bias, scales, ignore).add_(1.0)
    scales.mul_(4.0)
    y.backward(dy)
    assert torch.equal(x.grad, expected[1])


def test_a_quantized_input_is_used_in_place_of_x():
    x, *others, scales = linear_inputs(RAGGED, torch.bfloat16)
    results, _ = run_linear(torch.zeros_like(x), *others, scales, quantized_x=quantize(x, scales[0], FORWARD))
    assert_same_results(results, run_linear(x, *others, scales)[0])


def test_strides_change_no_matmul():
    x, weight, _, dy, scales = linear_inputs(RAGGED, torch.bfloat16)
    strided = [t.transpose(0, 1).contiguous().transpose(0, 1) for t in (x, weight, dy)]
    assert_same_results(
        run_linear(*strided[:2], None, strided[2], scales)[0], run_linear(x, weight, None, dy, scales)[0]
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**60])
def test_zeros_stay_zero(scale, dtype):
    x, weight, _, dy, _ = map(torch.zeros_like, linear_inputs(RAGGED, dtype))
    results, (recorded,) = run_linear(x, weight, None, dy, torch.full((3,), scale))
    assert not any(t.float().any() for t in (*results, *(t for quantized in recorded for t in quantized)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("huge", [1e30, torch.inf])
def test_huge_operands_saturate_and_stay_finite(huge, dtype):
    x, weight, _, dy, scales = linear_inputs(RAGGED, dtype)
    results, (recorded,) = run_linear(x * huge, weight * huge, None, dy * huge, scales)
    assert all(result.isfinite().all() for result in results)
    assert [quantized.saturated for quantized in recorded] == [x.numel(), weight.numel(), dy.numel()]
