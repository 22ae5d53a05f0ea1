"""The FP8 operators on a real device: their bits, their CUDA graphs and their speed."""

import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from nemo_rl_lite.ops.fp8 import FORWARD, GRADIENT, fp8_linear, quantize
from nemo_rl_lite.ops.rms_norm import DTYPES
from tests import simulated_gpu
from tests.support.fp8_ops import (
    LINEAR_SHAPES,
    NORMS,
    SCALE,
    assert_same_results,
    call_norm,
    every_bf16,
    extreme_rows,
    linear_inputs,
    near_ties,
    run_linear,
    run_norm,
)
from tests.support.marks import slow_if_simulated
from tests.support.norms import SHAPES, STYLES, norm_inputs
from tests.support.timing import is_real_gpu, microseconds

FLAG = "NEMO_RL_LITE_FORCE_MEMSET"


@pytest.fixture
def fp8_device(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 products need compute capability 8.9")
    return device


def assert_near(got, want, tolerance):
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.cpu().double(), b.cpu().double()
        assert (a - b).norm() <= tolerance * b.norm()


def is_quick(shape, norm, dtype):
    return shape in SHAPES or (norm, dtype) == ("llama", torch.bfloat16)


CASES = itertools.product([*SHAPES, (1025, 4096)], NORMS, DTYPES)


@pytest.mark.parametrize(
    ("shape", "norm", "dtype"), [case if is_quick(*case) else slow_if_simulated(*case) for case in CASES], ids=str
)
def test_the_norms_give_the_cpu_paths_bits(device, shape, norm, dtype):
    x, weight, dy = norm_inputs(shape, dtype)
    weight[2::3] *= 2.0**-16  # so that some results underflow
    results, quantized = run_norm(norm, x.to(device), weight.to(device), dy.to(device))
    expected, expected_quantized = run_norm(norm, x, weight, dy)
    assert_same_results([results[0], *quantized], [expected[0], *expected_quantized])
    if norm in STYLES:
        assert_same_results(results, expected)
    elif shape[1] > 1:  # LayerNorm's backward is torch's own, and of one column it leaves only rounding errors
        assert_near(results, expected, max(1e-4, torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_zero_and_huge_rows_stay_finite(device, norm, dtype):
    x = extreme_rows(33, dtype)
    inputs = x, *norm_inputs(x.shape, dtype)[1:]
    results, quantized = run_norm(norm, *(t.to(device) for t in inputs))
    assert_same_results(quantized, run_norm(norm, *inputs)[1])
    assert all(t.float().isfinite().all() for t in (*results, *quantized))


@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**60])
@pytest.mark.parametrize("values", [every_bf16(), near_ties()], ids=["every bf16", "near ties"])
def test_the_casts_give_the_cpus_bits(device, values, scale):
    scale, zeros = torch.tensor(scale), torch.zeros_like(values, device=device)
    there = values.to(device), scale.to(device)
    for dtype in (FORWARD, GRADIENT):
        assert_same_results(quantize(*there, dtype), quantize(values, scale, dtype))
    _, fused = call_norm("layer", zeros, -zeros, *there)  # 0 * -0 + bias is the bias
    assert_same_results(fused, quantize(values, scale, FORWARD))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [*LINEAR_SHAPES, ((1000,), 576, 1536)], ids=str)
def test_fp8_linear_agrees_with_the_cpus(fp8_device, shape, dtype):
    *tensors, scales = linear_inputs(shape, dtype)
    unaligned = F.pad(scales, (1, 0)).to(fp8_device)[1:]
    results, (recorded,) = run_linear(*(t.to(fp8_device) for t in tensors), unaligned)
    expected, (expected_recorded,) = run_linear(*tensors, scales)
    for got, want in zip(recorded, expected_recorded, strict=True):
        assert_same_results(got, want)
    assert_near(results, expected, max(2e-3, torch.finfo(dtype).eps))  # FP8 tensor cores add in fewer bits than fp32


def node_kinds(graph):
    if simulated_gpu.MODE:
        return dict(Counter(kind for kind, _ in graph.nodes))
    from cuda.bindings import driver

    def checked(status, *values):
        assert status == driver.CUresult.CUDA_SUCCESS
        return values

    handle = driver.CUgraph(graph.raw_cuda_graph())
    _, count = checked(*driver.cuGraphGetNodes(handle, 0))
    nodes, _ = checked(*driver.cuGraphGetNodes(handle, count))
    kinds = [checked(*driver.cuGraphNodeGetType(node))[0] for node in nodes]
    return dict(Counter(kind.name.removeprefix("CU_GRAPH_NODE_TYPE_").lower() for kind in kinds))


@pytest.mark.parametrize(
    ("flag", "nodes"), [("0", {"kernel": 2}), ("1", {"kernel": 1, "memset": 2})], ids=["fill", "memset"]
)
@pytest.mark.parametrize("norm", ["llama", "layer"])
@pytest.mark.parametrize("shape", [(16, 576), (4096, 4096)], ids=str)
def test_a_graph_holds_a_memset_only_with_the_flag(device, monkeypatch, report, shape, norm, flag, nodes):
    if device == "cpu":
        pytest.skip("graphs need a GPU")
    monkeypatch.setenv(FLAG, flag)
    x, weight, other = norm_inputs(shape if is_real_gpu(device) else (16, shape[1]), torch.bfloat16)
    inputs = [t.to(device) for t in (x, weight, weight.roll(3), SCALE)]
    call_norm(norm, *inputs)  # compiles and loads the kernels, which a capture does not allow
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        y, quantized = call_norm(norm, *inputs)
    kinds = node_kinds(graph)
    report(f"{norm} norm {shape}, {FLAG}={flag}: nodes {kinds}, {microseconds(device, graph.replay):.1f} us a replay")
    assert kinds == nodes

    inputs[0].copy_(other)
    for finding in quantized[1:]:
        finding.fill_(10**9)
    graph.replay()
    expected_y, expected = call_norm(norm, other, weight, weight.roll(3), SCALE)
    assert_same_results([y, *quantized], [expected_y, *expected])


@pytest.mark.parametrize("sizes", [(2048, 576, 1536), (8192, 4096, 4096), (8192, 4096, 14336)], ids=str)
def test_fp8_is_near_bf16_and_both_are_timed(fp8_device, report, sizes):
    rows, inputs, outputs = sizes if is_real_gpu(fp8_device) else (size // 512 * 16 for size in sizes)
    x, weight, _, dy, scales = (t.to(fp8_device) for t in linear_inputs(((rows,), inputs, outputs), torch.bfloat16))
    leaves = x.requires_grad_(), weight.requires_grad_()

    def both_ways(y):
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    def fp8_layer():
        return both_ways(fp8_linear(x, weight, None, scales, lambda *_: None))

    def bf16_layer():
        return both_ways(F.linear(x, weight))

    assert_near(fp8_layer(), bf16_layer(), 0.1)  # E5M2 keeps three significant bits
    x8, weight8 = quantize(x, scales[0], FORWARD).data, quantize(weight, scales[1], FORWARD).data
    inverses = 1 / scales[0], 1 / scales[1]
    pairs = {
        "one product": (
            lambda: torch._scaled_mm(x8, weight8.T, *inverses, out_dtype=torch.bfloat16),
            lambda: F.linear(x.detach(), weight.detach()),
        ),
        "forward and backward, with casts": (fp8_layer, bf16_layer),
    }
    for name, functions in pairs.items():
        fp8, bf16 = (microseconds(fp8_device, function) for function in functions)
        report(f"linear {rows} x {inputs} -> {outputs}, {name}: FP8 {fp8:.0f} us, bf16 {bf16:.0f} us")
