"""Recurrent layers and attention sinks on a GPU. Where fla, mamba_ssm or causal_conv1d is missing, a stand-in runs."""

from importlib.util import find_spec

import pytest
import torch

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention import by_blocks, flash
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.recurrence.tree import Tree
from tests.support import recurrent_kernels, sinks
from tests.support.operators import assert_near, both_ways
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.recurrence import cases
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import nested_pairs

SEGMENTS = [Segment(*pair) for pair in [(1, None), (2, 0), (130, 1), (70, 1), (3, 2), (9, 2), (5, None)]]
PACKAGES = {"delta rule": "fla", "mamba 2": "mamba_ssm", "convolution": "causal_conv1d"}


def run_in_bf16(name, gpu):
    """Checks an operator against fp64, and returns its description of what ran."""
    inputs, ours, plain = cases(SEGMENTS)[name]
    inputs = [x.bfloat16() for x in inputs]
    tree = Tree(SEGMENTS, gpu)
    got = both_ways(lambda *own: ours(tree, *own)[0], inputs, torch.bfloat16, gpu)
    assert_near(got, both_ways(plain, inputs, torch.float64), 3e-2)
    return ours(tree, *(x.to(gpu) for x in inputs))[1]


@pytest.mark.parametrize("name", PACKAGES)
def test_each_packages_kernel_is_used_and_near_fp64(gpu, monkeypatch, name):
    if not find_spec(PACKAGES[name]):
        assert run_in_bf16(name, gpu) == f"PyTorch, since {PACKAGES[name]} is not installed"
        recurrent_kernels.install(monkeypatch)
    assert run_in_bf16(name, gpu) == PACKAGES[name]


def without_state_gradients(kernel):
    def wrong(*arguments, **options):
        output, state = kernel(*arguments, **options)
        return output, state.detach()

    return wrong


def failing(_):
    def kernel(*arguments, **options):
        raise RuntimeError("Triton is too old")

    return kernel


@pytest.mark.parametrize("name", ["delta rule", "mamba 2"])
@pytest.mark.parametrize(("change", "reason"), [(without_state_gradients, "disagrees"), (failing, "failed: Triton")])
def test_a_kernel_that_fails_or_disagrees_is_not_used(gpu, monkeypatch, name, change, reason):
    recurrent_kernels.install(monkeypatch, change)
    assert run_in_bf16(name, gpu).startswith(f"PyTorch, since {PACKAGES[name]} {reason}")


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("family", "package"), [("qwen3.5", "fla"), ("bamba", "mamba_ssm")])
def test_start_up_names_the_kernels_and_the_reference_is_exact(group, tiny_model, monkeypatch, capsys, family, package):
    if not (find_spec(package) and find_spec("causal_conv1d")):
        tiny_model(family)  # first, or transformers would keep the stand-ins as it imports the model
        recurrent_kernels.install(monkeypatch)
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16-mixed", checkpointing=True))
    assert f"({package}) after a convolution (causal_conv1d)" in capsys.readouterr().out


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("attend", [flash.flash, by_blocks])
def test_sinks_are_near_fp64(gpu, attend, window):
    assert len(Contexts(sinks.SEGMENTS, gpu, window).runs) > 1
    sinks.assert_sinks_near_fp64(attend, gpu, window, torch.bfloat16, 3e-2)


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron h", "gpt_oss"])
def test_families_are_exact_and_give_the_stock_gradients(group, tiny_model, family):
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16", tokens=1000))
    policy, pairs = load_policy(group, tiny_model(family), tokens=1000), nested_pairs()
    model = drift(group.worker.models["policy"].lm.model)
    loss, gradients = stock_loss_and_gradients(tiny_model(family), pairs)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor().cpu() for name, p in model.named_parameters()}, gradients)
