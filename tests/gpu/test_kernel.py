"""The kernels on a real device."""

import itertools

import pytest
import torch

from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.rms_norm import DTYPES, rms_norm
from tests.support.marks import slow_if_simulated
from tests.support.norms import EPS, SHAPES, STYLES, assert_near_fp64, assert_same_bits, norm_inputs


def forward_and_backward(device, inputs, style):
    x, weight, dy = (tensor.detach().to(device) for tensor in inputs)
    y = rms_norm(x.requires_grad_(), weight.requires_grad_(), EPS, unit_offset=style[0], round_first=style[1])
    return [tensor.detach().cpu() for tensor in (y, *torch.autograd.grad(y, (x, weight), dy))]


def is_quick(shape, style, dtype):
    return shape in SHAPES or (style, dtype) == ("llama", torch.bfloat16)


CASES = itertools.product([*SHAPES, (2049, 4096)], STYLES, DTYPES)


@pytest.mark.parametrize(
    ("shape", "style", "dtype"), [case if is_quick(*case) else slow_if_simulated(*case) for case in CASES], ids=str
)
def test_rms_norm_gives_the_cpu_paths_bits(device, shape, style, dtype):
    inputs = norm_inputs(shape, dtype)
    results = forward_and_backward(device, inputs, STYLES[style])
    assert_same_bits(results, forward_and_backward("cpu", inputs, STYLES[style]))
    assert_near_fp64(results, *inputs, unit_offset=STYLES[style][0])


def test_rms_norm_passes_opcheck(device):
    x, weight, _ = (tensor.to(device).requires_grad_() for tensor in norm_inputs((6, 20), torch.bfloat16))
    report = torch.library.opcheck(torch.ops.nemo_rl_lite.rms_norm, (x, weight, EPS, *STYLES["llama"]))
    assert set(report.values()) == {"SUCCESS"}


def test_rms_norm_runs_on_the_current_stream(device):
    """A graph records only what is launched on the capturing stream."""
    if device == "cpu":
        pytest.skip("streams need a GPU")
    x, weight, other = (tensor.to(device) for tensor in norm_inputs((64, 576), torch.bfloat16))
    expected, graph = rms_norm(other, weight, EPS), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rms_norm(x, weight, EPS)
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)], ids=str)
def test_the_head_agrees_with_the_cpus(device, dtype, tolerance):
    torch.manual_seed(0)
    inputs, targets = (
        [torch.randn(shape).to(dtype) for shape in ((600, 64), (70_000, 64))],
        torch.randint(70_000, (600,)),
    )

    def run(device):
        leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
        logprobs = token_logprobs(*leaves, None, targets.to(device), LogitTransform(0.5, 30.0)).logprobs
        return [tensor.float().cpu() for tensor in (logprobs, *torch.autograd.grad(logprobs.sum(), leaves))]

    for got, want in zip(run(device), run("cpu"), strict=True):
        assert (got - want).norm() <= tolerance * want.norm()
