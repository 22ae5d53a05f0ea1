"""kernels/rms_norm.cu itself, without a GPU: compiled for real architectures, and executed through a host shim."""

import re
import shutil

import pytest
import torch

from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.ops.rms_norm import DTYPES
from nemo_rl_lite.ops.rms_norm import cuda as rms_norm_cuda
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch
from nemo_rl_lite.utils.shipped import KERNELS
from tests.support.kernels import ARCHITECTURES, assert_no_spills, build_shim, ptx_of_kernels, with_fault
from tests.support.marks import slow
from tests.support.norms import EPS, SHAPES, STYLES, assert_near_fp64, assert_same_bits, norm_inputs

SOURCE = KERNELS / rms_norm_cuda.SOURCE
NAMES = ["fold_rows"] + [
    f"{kernel}_{dtype}"
    for kernel in ("forward", "input_grad", "weight_grad")
    for dtype in ("float32", "bfloat16", "float16")
]


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(SOURCE, NAMES, tmp_path_factory.mktemp("shim"))


def run_both(launch, x, weight, dy, style):
    y, rstd = rms_norm_cuda.forward(launch, x, weight, EPS, *style)
    kernel = (y, *rms_norm_cuda.backward(launch, dy, x, weight, rstd, *style), rstd)
    y, rstd = rms_norm_torch.forward(x, weight, EPS, *style)
    return kernel, (y, *rms_norm_torch.backward(dy, x, weight, rstd, *style), rstd)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernel_gives_the_cpu_paths_bits_and_is_near_fp64(shim, shape, style, dtype):
    inputs = norm_inputs(shape, dtype)
    kernel, cpu = run_both(shim, *inputs, STYLES[style])
    assert_same_bits(kernel, cpu)
    assert_near_fp64(kernel[:3], *inputs, unit_offset=STYLES[style][0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeros_subnormals_and_unaligned_tensors(shim, dtype):
    x, weight, dy = norm_inputs((4, 64), dtype)
    x[0], x[1], dy[2] = 0.0, torch.finfo(dtype).tiny / 4, -0.0
    x, weight, dy = (torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in (x, weight, dy))
    assert x.data_ptr() % 16
    assert_same_bits(*run_both(shim, x, weight, dy, STYLES["llama"]))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("    __syncthreads();\n", ""),
        ("constexpr int VEC = 8;", "constexpr int VEC = 8;\n#define __fadd_rn(a, b) (a)\n"),
    ],
    ids=["missing barrier", "dropped terms"],
)
def test_the_shim_exposes_a_faulty_kernel(tmp_path, right, wrong):
    faulty = build_shim(with_fault(SOURCE, right, wrong, tmp_path), NAMES, tmp_path)
    kernel, cpu = run_both(faulty, *norm_inputs((5, 576), torch.float32), STYLES["llama"])
    assert not torch.equal(kernel[0], cpu[0])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_compiles_without_spills(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin, log = nvrtc.compile_cubin(rms_norm_cuda.SOURCE, architecture, "--ptxas-options=-v", "--no-cache")
    assert cubin.startswith(b"\x7fELF")
    assert_no_spills(log, NAMES)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", [slow("sm_80"), "sm_90", slow("sm_100")])
def test_nvcc_emits_wide_loads_and_neither_spills_atomics_nor_fused_operations(tmp_path, architecture):
    for ptx in ptx_of_kernels(SOURCE, NAMES, architecture, tmp_path).values():
        assert re.search(r"ld\.global(\.nc)?\.v4\.[ubf]32", ptx)
        assert re.search(r"st\.global\.v4\.[ubf]32", ptx)
        assert not re.search(r"\b(atom|red|fma)\.|\.approx|\.ftz", ptx)
