"""Hybrid models and attention sinks in packs, against stock transformers one sequence at a time."""

import pytest
import torch
from torch._dynamo.utils import counters

from nemo_rl_lite.batch import build_pack
from nemo_rl_lite.model.pretrained import load_model
from nemo_rl_lite.model.probe import build_logprob_model
from nemo_rl_lite.model.transforms import recurrent
from nemo_rl_lite.ops.recurrence import scan
from tests.support.marks import slow
from tests.support.oracle import assert_gradients_close, drift, stock_logprobs, stock_loss_and_gradients, stock_model
from tests.support.runs import (
    DPO_LOSS,
    assert_exact_first_step,
    load_policy,
    local_config,
    read_metrics,
    trained,
)
from tests.support.tiny import nested_pairs

KERNELS = {
    "qwen3.5": "the gated delta rule (PyTorch, since fla needs a GPU)",
    "qwen3.5 moe": "the gated delta rule",
    "qwen3 next": "the gated delta rule",
    "nemotron h": "2 layer(s) on Mamba 2's scan (PyTorch, since mamba_ssm needs a GPU)",
    "bamba": "Mamba 2's scan",
    "falcon h1": "Mamba 2's scan",
    "gpt_oss": "our CPU kernel, with sinks",
}
KINDS = ["qwen3.5", "nemotron h", "gpt_oss"]


def assert_stock_gradients(workers, folder, **settings):
    groups = nested_pairs()
    policy = load_policy(workers, folder, tokens=1000, **settings)
    model = drift(workers.worker.models["policy"].lm.model)
    loss = policy.forward_backward(groups, DPO_LOSS).metrics["loss"]
    expected_loss, expected = stock_loss_and_gradients(folder, groups)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [*((family, False) for family in KERNELS), ("qwen3.5", True), slow("nemotron h", True)],
)
def test_loss_and_gradients_are_the_stock_models(local_group, tiny_model, capsys, family, checkpointing):
    assert_stock_gradients(local_group, tiny_model(family), checkpointing=checkpointing)
    said = capsys.readouterr().out
    assert "each prompt stored once" in said
    assert KERNELS[family] in said


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_compiled_layers_give_the_stock_gradients_and_are_exact(local_group, tiny_model, family):
    torch.compiler.reset()
    assert_stock_gradients(local_group, tiny_model(family), checkpointing=True, compile=True)
    torch.compiler.reset()
    counters.clear()
    assert_exact_first_step(load_policy(local_group, tiny_model(family), "bfloat16-mixed", compile=True))
    assert counters["stats"]["unique_graphs"] > 0
    assert not any("recompile" in reason.lower() for reason in counters["unimplemented"])


@pytest.mark.parametrize("family", ["qwen3.5", slow("nemotron h")])
def test_that_check_sees_a_state_that_carries_no_gradient(local_group, tiny_model, monkeypatch, family):
    def detached(function, batch, count, *tensors, real=scan._from_parents):
        return real(function, batch, count, *tensors[:count], *(state.detach() for state in tensors[count:]))

    monkeypatch.setattr(scan, "_from_parents", detached)
    with pytest.raises(AssertionError, match=r"^model\."):  # a gradient, and not the loss
        assert_stock_gradients(local_group, tiny_model(family))


@pytest.mark.parametrize("precision", ["bfloat16-mixed", slow("float32"), slow("bfloat16")])
@pytest.mark.parametrize("family", [family if family in KINDS else slow(family) for family in KERNELS])
def test_the_reference_equals_the_policy(local_group, tiny_model, family, precision):
    policy = load_policy(local_group, tiny_model(family), precision, tokens=1000)
    assert policy.forward_backward(nested_pairs(), DPO_LOSS).metrics["ref_logprob_max_abs_diff"] == 0
    policy.step(0.0)
    assert_exact_first_step(policy)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3.5", {}),
        slow("nemotron h", {"target_modules": ["in_proj", "q_proj"]}),
        slow("gpt_oss", {}),
    ],
)
def test_adapters_train(local_group, tiny_model, family, lora):
    policy = load_policy(
        local_group, tiny_model(family), "bfloat16", checkpointing=True, lora={"enabled": True, **lora}
    )
    assert_exact_first_step(policy)
    weights = local_group.worker.models["policy"].lm.named_parameters()
    moved = [bool(weight.full_tensor().any()) for name, weight in weights if "lora_B" in name and "_proj" in name]
    assert moved
    assert all(moved)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_a_precomputed_reference_is_exact(tiny_model, tmp_path, family):
    settings = {"dpo": {"reference": "precomputed"}, "policy": {"precision": "bfloat16-mixed"}}
    _, first, second = read_metrics(trained(local_config(tiny_model(family), tmp_path, **settings)))
    assert first["train/ref_logprob_max_abs_diff"] == 0 < second["train/ref_logprob_max_abs_diff"]


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron h"])
def test_outside_a_pack_the_stock_forward_runs(tiny_model, monkeypatch, family):
    group = nested_pairs()[0]
    expected = stock_logprobs(stock_model(tiny_model(family)), group.prompt, group.continuations[1])
    model = stock_model(tiny_model(family))
    recurrent.pack_recurrent_layers(model)
    monkeypatch.delattr(recurrent, "recurrence")
    assert torch.equal(stock_logprobs(model, group.prompt, group.continuations[1]), expected)


def test_a_layer_that_we_lack_runs_one_sequence_at_a_time(tiny_model):
    lm, notes, _ = build_logprob_model(load_model(tiny_model("jamba")), 64)
    assert not lm.shares_prompts
    assert "carry state" in notes[-1]


def test_the_pairs_have_nested_prefixes_and_short_parents():
    segments = build_pack(nested_pairs()).segments
    parents = [segments[parent] for _, parent in segments if parent is not None]
    assert any(length < 3 and parent is not None and segments[parent].parent is not None for length, parent in parents)
