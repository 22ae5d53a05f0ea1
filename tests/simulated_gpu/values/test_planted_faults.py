"""With a fault put in, the GPU's tests fail."""

import functools

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import CheckpointError

from nemo_rl_lite.model.transforms import attention, build
from nemo_rl_lite.ops.attention import flash
from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.ops.fp8 import FORWARD
from nemo_rl_lite.utils.shipped import KERNELS
from tests.gpu import test_fused_kernels as checks
from tests.simulated_gpu.launcher import Launcher
from tests.simulated_gpu.operators import GPU
from tests.support.kernels import with_fault
from tests.support.runs import assert_exact_first_step, load_policy

BF16 = torch.bfloat16
FAULTS = {
    "SwiGLU's slope": (
        ("elementwise.cu", "(1.0f - sigmoid)", "sigmoid"),
        lambda _: checks.test_swiglu_is_near_fp64(GPU, 1, BF16),
    ),
    "RoPE's backward": (
        ("elementwise.cu", "(side ^ backward)", "side"),
        lambda _: checks.test_rope_has_the_stock_bits(GPU, 44, BF16, BF16),
    ),
    "a barrier in the log-softmax": (
        ("logprobs.cu", "  __syncthreads();\n  value = of_warps[0];", "  value = of_warps[0];"),
        lambda patches: checks.test_the_head_is_near_fp64(GPU, patches, 50_001, BF16),
    ),
    "AdamW's remainder": (
        ("adamw.cu", "(int)(short)bits", "(int)bits"),
        lambda _: checks.test_adamw_follows_torchs_in_fp64(GPU, BF16),
    ),
    "a barrier in the transpose": (
        ("fp8_cast.cu", "  __syncthreads();  // the tile is whole\n", ""),
        lambda _: checks.test_the_cast_and_its_transpose_have_the_cpus_bits(GPU, (131, 67), FORWARD, BF16),
    ),
}


@pytest.mark.parametrize(("fault", "check"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_fails_its_check(monkeypatch, tmp_path, fault, check):
    name, right, wrong = fault
    faulty = Launcher(with_fault(KERNELS / name, right, wrong, tmp_path))
    monkeypatch.setattr(nvrtc, "launcher", lambda *_: faulty)
    with pytest.raises(AssertionError):
        check(monkeypatch)


def test_checking_flash_within_the_first_layer_breaks_recomputation(gpu_group, tiny_model, monkeypatch):
    check_once = functools.cache(flash.flash_obstacle)
    monkeypatch.setattr(attention, "_obstacle", lambda q, *_: check_once(q.device, q.dtype, 8) if q.is_cuda else "CPU")
    with pytest.raises(CheckpointError):
        load_policy(gpu_group, tiny_model("llama"), "bfloat16-mixed", checkpointing=True)


@pytest.mark.parametrize("hook_stays", [False, True])
def test_an_all_reduce_hook_that_stays_is_a_hazard(gpu_group, tiny_model, monkeypatch, ledger, hook_stays):
    monkeypatch.setattr(build, "needs_fsdp", lambda *_: True)
    policy = load_policy(gpu_group, tiny_model("llama"), "bfloat16-mixed", tokens=64)
    for module in gpu_group.worker.models["policy"].lm.modules():
        if hook_stays and isinstance(module, FSDPModule):
            module.set_all_reduce_hook(lambda _: None)
    assert_exact_first_step(policy)
    assert bool(ledger.hazards) == hook_stays
    ledger.reset()
