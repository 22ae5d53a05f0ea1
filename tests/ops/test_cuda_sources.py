"""The fused kernels compile for real architectures. `make gpu-sim` executes them."""

import pytest

from nemo_rl_lite.ops import adamw, elementwise, invariance, softmax
from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.utils.shipped import KERNELS
from tests.support.kernels import ARCHITECTURES, assert_no_spills, kernel_names


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("source", [module.SOURCE for module in (adamw, elementwise, fp8_cuda, invariance, softmax)])
def test_nvrtc_compiles_without_spills(source, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin, log = nvrtc.compile_cubin(source, architecture, "--ptxas-options=-v", "--no-cache")
    assert cubin.startswith(b"\x7fELF")
    assert_no_spills(log, kernel_names(KERNELS / source))
