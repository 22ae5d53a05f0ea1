"""kernels/rms_norm.cu itself, without a GPU: compiled for real architectures, and executed through a host shim."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from nemo_rl_lite.ops import nvrtc, rms_norm_cuda, rms_norm_torch
from nemo_rl_lite.ops.rms_norm import DTYPES
from nemo_rl_lite.shipped import KERNELS
from tests.support.norms import EPS, SHAPES, STYLES, assert_near_fp64, assert_same_bits, norm_inputs

SOURCE = KERNELS / rms_norm_cuda.SOURCE
NAMES = ["fold_rows"] + [
    f"{kernel}_{dtype}"
    for kernel in ("forward", "input_grad", "weight_grad")
    for dtype in ("float32", "bfloat16", "float16")
]


def build_shim(source, folder):
    if not shutil.which("g++"):
        pytest.skip("the host shim needs g++")
    library = folder / "shim.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"]
    # A misaligned 16-byte access faults on a GPU, so it must here too.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += [f'-DSOURCE="{source}"', "-DKERNELS=" + " ".join(f"X({name})" for name in NAMES)]
    subprocess.run(["g++", *flags, Path(__file__).parents[1] / "support/host_shim.cpp", "-o", library], check=True)
    entry = ctypes.CDLL(str(library)).launch

    def launch(kernel, blocks, threads, *arguments):
        parameters = nvrtc.Parameters(arguments)
        assert entry(kernel.encode(), blocks, threads, ctypes.c_void_p(parameters.address)) == 0

    return launch


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(SOURCE, tmp_path_factory.mktemp("shim"))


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
    faulty = tmp_path / "faulty.cu"
    faulty.write_text(SOURCE.read_text().replace(right, wrong))
    kernel, cpu = run_both(build_shim(faulty, tmp_path), *norm_inputs((5, 576), torch.float32), STYLES["llama"])
    assert not torch.equal(kernel[0], cpu[0])


def assert_no_spills(log):
    assert sorted(re.findall(r"Compiling entry function '(\w+)'", log)) == sorted(NAMES)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(frames) >= len(NAMES)
    assert set(frames) == {("0", "0", "0")}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_nvrtc_compiles_without_spills(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin, log = nvrtc.compile_cubin(rms_norm_cuda.SOURCE, architecture, "--ptxas-options=-v", "--no-cache")
    assert cubin.startswith(b"\x7fELF")
    assert_no_spills(log)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_nvcc_emits_wide_loads_and_neither_spills_atomics_nor_fused_operations(tmp_path, architecture):
    command = ["nvcc", "-std=c++17", f"-arch={architecture}", "-cubin", "-Xptxas=-v", "--keep", SOURCE]
    assert_no_spills(subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr)
    kernels = next(tmp_path.glob("*.ptx")).read_text().split(".entry")[1:]
    assert len(kernels) == len(NAMES)
    for ptx in kernels:
        assert re.search(r"ld\.global(\.nc)?\.v4\.[ubf]32", ptx)
        assert re.search(r"st\.global\.v4\.[ubf]32", ptx)
        assert not re.search(r"\b(atom|red|fma)\.|\.approx|\.ftz", ptx)
