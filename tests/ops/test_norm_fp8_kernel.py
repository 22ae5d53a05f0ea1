"""kernels/norm_fp8.cu itself, without a GPU: compiled for real architectures, and executed through a host shim."""

import ctypes
import re
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.ops.fp8 import FORWARD
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import cuda as norm_fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import pytorch as norm_fp8_torch
from nemo_rl_lite.ops.rms_norm import DTYPES
from nemo_rl_lite.utils.shipped import KERNELS
from tests.support.fp8_ops import NORMS, SCALE, assert_same_results, every_bf16, extreme_rows, near_ties
from tests.support.kernels import ARCHITECTURES, assert_no_spills, build_shim, ptx_of_kernels, with_fault
from tests.support.norms import EPS, SHAPES, STYLES, norm_inputs

SOURCE = KERNELS / norm_fp8_cuda.SOURCE
FUSED = [f"{norm}_norm_fp8_{dtype}" for norm in ("rms", "layer") for dtype in ("float32", "bfloat16", "float16")]
NAMES = ["fill_zeros", *FUSED]


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(SOURCE, NAMES, tmp_path_factory.mktemp("shim"))


def host_memset(buffer):
    ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)


class PoisonedAllocations(TorchDispatchMode):
    """Makes new buffers large and positive, and allows no other operator, since on a GPU any might be a memset."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator == torch.ops.aten.new_empty.default
        buffer = operator(*args, **kwargs)
        ctypes.memset(buffer.data_ptr(), 0x7B, buffer.nbytes)
        return buffer


def run_both(launch, norm, x, weight, memset=None, scale=SCALE, bias=None):
    if norm in STYLES:
        name, arguments = "rms_norm", (x, weight, EPS, scale, *STYLES[norm])
    else:
        bias = weight.roll(3) if norm == "layer" and bias is None else bias
        name, arguments = "layer_norm", (x, weight, bias, EPS, scale)
    with PoisonedAllocations():
        kernel = getattr(norm_fp8_cuda, name)(launch, memset, *arguments)
    return kernel, getattr(norm_fp8_torch, name)(*arguments)


def lossy_inputs(shape, dtype):
    """Under SCALE some results saturate, and those of every third column lie about the least subnormal."""
    x, weight, _ = norm_inputs(shape, dtype)
    weight[2::3] *= 2.0**-16
    return x, weight


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernel_gives_the_cpu_paths_bits(shim, shape, norm, dtype):
    assert_same_results(*run_both(shim, norm, *lossy_inputs(shape, dtype)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_zero_huge_and_unaligned_inputs_stay_finite(shim, norm, dtype):
    inputs = extreme_rows(67, dtype), norm_inputs((1, 67), dtype)[1]
    x, weight = (torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in inputs)
    assert x.data_ptr() % 16
    kernel, cpu = run_both(shim, norm, x, weight)
    assert_same_results(kernel, cpu)
    assert all(t.float().isfinite().all() for t in kernel[:4])


@pytest.mark.parametrize("norm", [*STYLES, "layer without bias"])
def test_zeros_stay_zero(shim, norm):
    kernel, _ = run_both(shim, norm, torch.zeros(3, 33), torch.ones(33), scale=torch.tensor(2.0**60))
    assert not any(t.float().any() for t in kernel[:4])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_amax(shim, value, norm):
    x, weight = lossy_inputs((5, 33), torch.bfloat16)
    x[1, 2] = value
    kernel, cpu = run_both(shim, norm, x, weight)
    assert_same_results(kernel, cpu)
    assert kernel[2].isnan()


@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**60])
@pytest.mark.parametrize("values", [every_bf16(), near_ties()], ids=["every bf16", "near ties"])
def test_the_kernels_cast_is_torchs(shim, values, scale):
    zeros = torch.zeros_like(values)  # 0 * -0 + bias is the bias, even where that is -0
    kernel, cpu = run_both(shim, "layer", zeros[None], -zeros, scale=torch.tensor(scale), bias=values)
    expected = (values.float() * scale).clamp(-448, 448).to(FORWARD)
    assert_same_results([kernel[0][0], kernel[1][0]], [values, expected])
    assert_same_results(kernel, cpu)


@pytest.mark.parametrize("norm", ["llama", "layer"])
@pytest.mark.parametrize(
    ("flag", "clearing"), [(None, ["fill_zeros"]), ("0", ["fill_zeros"]), ("1", ["memset", "memset"])], ids=str
)
def test_only_the_flag_puts_a_memset_in_the_launch_sequence(shim, monkeypatch, flag, clearing, norm):
    sequence = []

    class Launcher:
        def __call__(self, kernel, *arguments):
            sequence.append(kernel)
            shim(kernel, *arguments)

        def memset(self, buffer):
            sequence.append("memset")
            host_memset(buffer)

    monkeypatch.setattr(nvrtc, "launcher", lambda *_: Launcher())
    monkeypatch.delenv("NEMO_RL_LITE_FORCE_MEMSET", raising=False)
    if flag is not None:
        monkeypatch.setenv("NEMO_RL_LITE_FORCE_MEMSET", flag)
    x, weight = lossy_inputs((9, 300), torch.bfloat16)
    launch, memset = fp8_cuda.driver(norm_fp8_cuda.SOURCE, x)
    kernel, cpu = run_both(launch, norm, x, weight, memset)
    assert_same_results(kernel, cpu)
    assert (kernel[3] > 0).all()
    assert sequence == [*clearing, f"{'layer' if norm == 'layer' else 'rms'}_norm_fp8_bfloat16"]


@pytest.mark.parametrize("norm", ["llama", "layer"])
def test_the_poison_shows_if_the_buffers_are_not_cleared(shim, norm):
    kernel, cpu = run_both(shim, norm, *lossy_inputs((9, 300), torch.float32), memset=lambda _: None)
    assert kernel[2] != cpu[2]
    assert (kernel[3] != cpu[3]).all()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("  __syncthreads();  // between two sums\n", ""),
        ("  __syncthreads();\n    if (threadIdx.x != 0)", "  if (threadIdx.x != 0)"),
        (" - 1 + (size >> DROPPED & 1)", ""),
    ],
    ids=["no barrier between sums", "no barrier before publishing", "ties away from zero"],
)
def test_the_shim_exposes_a_faulty_kernel(tmp_path, right, wrong):
    faulty = build_shim(with_fault(SOURCE, right, wrong, tmp_path), NAMES, tmp_path)
    results = run_both(faulty, "layer", *lossy_inputs((5, 576), torch.bfloat16))
    with pytest.raises(AssertionError):
        assert_same_results(*results)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_compiles_without_spills(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin, log = nvrtc.compile_cubin(norm_fp8_cuda.SOURCE, architecture, "--ptxas-options=-v", "--no-cache")
    assert cubin.startswith(b"\x7fELF")
    assert_no_spills(log, NAMES)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_emits_wide_accesses_only_integer_atomics_and_no_fused_operations(tmp_path):
    kernels = ptx_of_kernels(SOURCE, NAMES, "sm_90", tmp_path)
    for ptx in map(kernels.get, FUSED):
        assert re.search(r"ld\.global(\.nc)?\.v4\.[ubf]32", ptx)
        assert re.search(r"st\.global\.v4\.[ubf]32", ptx)
        assert set(re.findall(r"\b(?:atom|red)\.\S*?(\w+\.\w+)\s", ptx)) == {"max.u32", "add.u64"}
        assert not re.search(r"\bfma\.|\.approx|\.ftz", ptx)
