import pytest
import torch
import torch.nn.functional as F

from nemo_rl_lite.ops.fp8 import FORWARD, quantize
from nemo_rl_lite.ops.norm_fp8 import layer_norm_fp8, rms_norm_fp8
from nemo_rl_lite.ops.rms_norm import DTYPES, rms_norm
from tests.support.fp8_ops import NORMS, SCALE, assert_same_results, call_norm, extreme_rows, run_norm
from tests.support.norms import EPS, SHAPES, STYLES, norm_inputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_rms_norm_fp8_has_the_bits_and_gradients_of_rms_norm(style, dtype):
    x, weight, dy = norm_inputs((6, 300), dtype)
    x, dy = x.view(2, 3, 300).transpose(0, 1).requires_grad_(), dy.view(3, 2, 300)
    y = rms_norm(x, weight.requires_grad_(), EPS, unit_offset=STYLES[style][0], round_first=STYLES[style][1])
    results, _ = run_norm(style, x, weight, dy)
    assert_same_results(results, (y, *torch.autograd.grad(y, (x, weight), dy)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_the_cast_is_that_of_y(norm, dtype):
    x, weight, dy = norm_inputs((6, 300), dtype)
    (y, *_), quantized = run_norm(norm, x.view(2, 3, 300), weight, dy.view(2, 3, 300))
    assert_same_results(quantized, quantize(y, SCALE, FORWARD))
    assert quantized.saturated > 0
    assert not any(t.requires_grad for t in quantized)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", ["layer", "layer without bias"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layer_norm_is_near_fp64(shape, norm, dtype):
    x, weight, dy = norm_inputs(shape, dtype)
    x += x.abs().amax(1, keepdim=True)  # so that the mean matters
    results, _ = run_norm(norm, x, weight, dy.T.contiguous().T)
    leaves = [t.double().requires_grad_() for t in (x, weight, weight.roll(3))][: len(results) - 1]
    y = F.layer_norm(leaves[0], shape[1:], *leaves[1:], eps=EPS)
    unit = torch.finfo(dtype).eps + 16 * torch.finfo(torch.float32).eps
    for got, want in zip(results, (y, *torch.autograd.grad(y, leaves, dy.double())), strict=True):
        assert got.dtype == dtype
        size = want.abs().amax(-1, keepdim=True)
        assert ((got.double() - want).abs() <= unit * size + torch.finfo(torch.float16).tiny / 512).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_zero_constant_and_huge_rows_stay_finite(norm, dtype):
    x = extreme_rows(33, dtype)
    results, quantized = run_norm(norm, x, *norm_inputs(x.shape, dtype)[1:])
    assert all(t.float().isfinite().all() for t in (*results, *quantized))


@pytest.mark.parametrize("norm", [*STYLES, "layer without bias"])
@pytest.mark.parametrize("rows", [0, 3])
def test_zeros_and_no_rows_give_zeros(rows, norm):
    (y, dx, dw), quantized = run_norm(norm, torch.zeros(rows, 7), torch.ones(7), torch.ones(rows, 7))
    assert y.shape == dx.shape == quantized.data.shape == (rows, 7)
    assert not any(t.float().any() for t in (y, dw, *quantized))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_amax(value, norm):
    x, weight, dy = norm_inputs((3, 7), torch.float32)
    x[1, 2] = value
    assert run_norm(norm, x, weight, dy)[1].amax.isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(dtype):
    x, weight, _ = norm_inputs((6, 20), dtype)
    x, weight, bias = (t.requires_grad_() for t in (x.view(2, 3, 20).transpose(0, 1), weight, weight.roll(3)))
    ops = torch.ops.nemo_rl_lite
    checks = (
        "test_schema",
        "test_autograd_registration",
        "test_faketensor",
    )  # the fourth would sum FP8, which torch cannot
    reports = [
        torch.library.opcheck(ops.rms_norm_fp8, (x, weight, EPS, SCALE, *STYLES["llama"]), test_utils=checks),
        torch.library.opcheck(ops.layer_norm_fp8, (x, weight, bias, EPS, SCALE), test_utils=checks),
        torch.library.opcheck(ops.layer_norm_fp8, (x, weight, None, EPS, SCALE), test_utils=checks),
    ]
    assert {result for report in reports for result in report.values()} == {"SUCCESS"}


@pytest.mark.parametrize("norm", ["llama", "layer"])
def test_tracing_changes_no_bit(norm):
    x, weight, dy = norm_inputs((6, 20), torch.bfloat16)
    traced = torch.compile(call_norm, backend="aot_eager", fullgraph=True)
    y, quantized = traced(norm, x.requires_grad_(), weight, weight.roll(3), SCALE)
    expected, expected_quantized = run_norm(norm, x, weight, dy)
    assert_same_results([y, *torch.autograd.grad(y, x, dy), *quantized], [*expected[:2], *expected_quantized])


def test_what_the_kernels_would_misread_is_refused():
    x, weight = torch.ones(2, 4), torch.ones(4)
    with pytest.raises(ValueError, match="a weight of its dtype, device and width"):
        rms_norm_fp8(x, weight.bfloat16(), EPS, SCALE)
    with pytest.raises(ValueError, match="a bias of its dtype, device and width"):
        layer_norm_fp8(x, weight, weight[:3], EPS, SCALE)
    with pytest.raises(ValueError, match="0-dim fp32 tensor"):
        layer_norm_fp8(x, weight, None, EPS, SCALE.double())
