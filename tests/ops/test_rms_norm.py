import pytest
import torch

from nemo_rl_lite.ops.rms_norm import DTYPES, rms_norm
from tests.support.norms import EPS, STYLES, assert_near_fp64, assert_same_bits, norm_inputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_opcheck(dtype, style):
    x, weight, dy = norm_inputs((6, 20), dtype)
    x, dy = x.view(2, 3, 20).transpose(0, 1), dy.view(3, 2, 20)
    _, rstd = torch.ops.nemo_rl_lite.rms_norm(x, weight, EPS, *STYLES[style])
    reports = [
        torch.library.opcheck(torch.ops.nemo_rl_lite.rms_norm_backward, (dy, x, weight, rstd, *STYLES[style])),
        torch.library.opcheck(
            torch.ops.nemo_rl_lite.rms_norm, (x.requires_grad_(), weight.requires_grad_(), EPS, *STYLES[style])
        ),
    ]
    assert {result for report in reports for result in report.values()} == {"SUCCESS"}


@pytest.mark.parametrize("unit_offset", [False, True])
def test_autograd_is_near_fp64(unit_offset):
    x, weight, dy = norm_inputs((40, 100), torch.float32)
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = rms_norm(*leaves, EPS, unit_offset=unit_offset)
    results = (y, *torch.autograd.grad(y, leaves, dy))
    assert_near_fp64(results, x, weight, dy, unit_offset)
    with pytest.raises(AssertionError):
        assert_near_fp64(results, x, weight, dy, not unit_offset)


def test_a_rows_bits_depend_on_neither_its_neighbours_nor_threads_nor_grad_mode():
    x, weight, _ = norm_inputs((300, 576), torch.float32)
    together = rms_norm(x, weight.requires_grad_(), EPS).detach()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            assert_same_bits([rms_norm(row, weight, EPS) for row in x], together)
    finally:
        torch.set_num_threads(threads)


def test_no_rows():
    weight = torch.ones(4, requires_grad=True)
    rms_norm(torch.ones(0, 4), weight, EPS).sum().backward()
    assert torch.equal(weight.grad, torch.zeros(4))


@pytest.mark.parametrize("weight", [torch.ones(3), torch.ones(4, dtype=torch.bfloat16), torch.ones(1, 4)])
def test_a_mismatched_weight_is_refused(weight):
    with pytest.raises(ValueError, match="a weight of its dtype, device and width"):
        rms_norm(torch.ones(2, 4), weight, EPS)
