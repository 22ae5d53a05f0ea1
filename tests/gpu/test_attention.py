"""Attention over a pack on a GPU, against fp64."""

import functools

import pytest
import torch

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention import by_blocks, flash
from nemo_rl_lite.ops.attention.contexts import Contexts
from tests.support.operators import ATTENTION_SCALE, assert_near, both_ways, noise, plain_attention
from tests.support.runs import load_policy

# A system prompt with 30 prompts under it, each with two replies, and a sequence that shares nothing.
SEGMENTS = [Segment(200, None)]
for _ in range(30):
    SEGMENTS += [Segment(5, 0), Segment(3, len(SEGMENTS)), Segment(8, len(SEGMENTS))]
SEGMENTS.append(Segment(17, None))


@pytest.fixture
def flash_gpu(gpu):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no FlashAttention")
    return gpu


def assert_near_fp64(attend, contexts, dtype, tolerance, **softcap):
    inputs = [tensor.to(dtype) for tensor in noise(*((contexts.starts[-1], heads, 16) for heads in (4, 2, 2)))]
    plain = functools.partial(plain_attention, SEGMENTS, contexts.window, softcap.get("softcap"))
    ours = functools.partial(attend, contexts=contexts, scale=ATTENTION_SCALE, **softcap)
    assert_near(both_ways(ours, inputs, dtype, contexts.device), both_ways(plain, inputs, torch.float64), tolerance)


@pytest.mark.parametrize("window", [None, 1, 6, 100])
def test_flash_is_near_fp64_over_several_runs(flash_gpu, window):
    contexts = Contexts(SEGMENTS, flash_gpu, window)
    assert len(contexts.runs) > 2
    assert_near_fp64(flash.flash, contexts, torch.bfloat16, 2e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-2)], ids=str)
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (6, 2.0)])
def test_blocks_are_near_fp64(gpu, window, softcap, dtype, tolerance):
    assert_near_fp64(by_blocks, Contexts(SEGMENTS, gpu, window), dtype, tolerance, softcap=softcap)


def test_backward_keeps_no_copy_of_a_shared_prompts_keys(flash_gpu):
    contexts, kept = Contexts(SEGMENTS, flash_gpu), []
    shapes = [(contexts.starts[-1], heads, 16) for heads in (4, 2, 2)]
    q, k, v = (tensor.to(flash_gpu, torch.bfloat16).requires_grad_() for tensor in noise(*shapes))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        flash.flash(q, k, v, contexts, ATTENTION_SCALE)
    logsumexp_bytes = 4 * q[..., 0].numel()
    assert sum(kept) == 2 * q.nbytes + k.nbytes + v.nbytes + logsumexp_bytes


@pytest.mark.parametrize("width", [64, 128, 256])
def test_nothing_stands_in_flashs_way(flash_gpu, width):
    assert flash.flash_obstacle(flash_gpu, torch.bfloat16, width) is None


def test_a_flash_that_fails_or_disagrees_is_not_used(flash_gpu, monkeypatch):
    assert flash.flash_obstacle(flash_gpu, torch.float32, 64).startswith("FlashAttention failed: ")

    def without_windows(q, k, v, contexts, scale, real=flash.flash):
        return real(q, k, v, Contexts(contexts.segments, contexts.device), scale)

    monkeypatch.setattr(flash, "flash", without_windows)
    assert flash.flash_obstacle(flash_gpu, torch.bfloat16, 64) == "FlashAttention disagrees with them"


@pytest.mark.usefixtures("flash_gpu")
@pytest.mark.parametrize(
    ("family", "precision", "kernel"),
    [
        ("llama", "bfloat16", "2 layer(s) on FlashAttention"),
        ("mistral", "bfloat16", "2 layer(s) on FlashAttention"),
        ("gemma3", "bfloat16", "2 layer(s) on FlashAttention"),
        ("gemma2", "bfloat16", "takes no softcap"),
        ("llama", "float32", "takes no float32"),
    ],
)
def test_start_up_says_which_kernel_serves(group, tiny_model, capsys, family, precision, kernel):
    load_policy(group, tiny_model(family), precision)
    said = capsys.readouterr().out
    assert kernel in said
    assert ("precision=bfloat16-mixed" in said) == (precision == "float32")
