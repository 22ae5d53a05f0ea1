"""Which kernels a model gets, what it does without them, and what a step measures."""

import functools
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.model.transforms.fuse import fuse_blocks
from nemo_rl_lite.ops.backends import cpu
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients, stock_model
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy, local_config, read_metrics, trained
from tests.support.tiny import random_pairs

needs_avx2 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        pytest.param({}, "built for this processor; 2 SwiGLU and 2 RoPE fused", marks=needs_avx2),
        ({cpu.SWITCH: "0"}, f"PyTorch's, since {cpu.SWITCH}=0"),
        ({"CXX": "no-such-compiler"}, "PyTorch's, since ours cannot be built"),
    ],
)
def test_with_or_without_our_kernels_shared_openings_give_the_stock_gradients(
    local_group, tiny_model, monkeypatch, capsys, variables, said
):
    monkeypatch.delenv(cpu.SWITCH, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cpu, "_library", functools.cache(cpu._library.__wrapped__))
    assert_exact_first_step(load_policy(local_group, tiny_model("llama")))
    assert f"CPU kernels: {said}" in capsys.readouterr().out

    openings = [*range(10, 22)], [*range(10, 40)]
    pairs = [Group(openings[n % 2] + pair.prompt, pair.continuations) for n, pair in enumerate(random_pairs(6))]
    policy, (loss, gradients) = (
        load_policy(local_group, tiny_model("llama")),
        stock_loss_and_gradients(tiny_model("llama"), pairs),
    )
    model = drift(local_group.worker.models["policy"].lm.model)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, gradients)


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


class Swapped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


@needs_avx2
@pytest.mark.parametrize(
    ("kind", "activation", "fused"),
    [(LlamaMLP, "silu", 1), (LlamaMLP, "swish", 1), (LlamaMLP, "gelu", 0), (Clamped, "silu", 0), (Swapped, "silu", 0)],
)
def test_only_a_true_swiglu_is_fused(kind, activation, fused):
    block = kind(LlamaConfig(hidden_size=32, intermediate_size=8, hidden_act=activation))
    assert fuse_blocks(block).startswith(f"{fused} SwiGLU")


def test_the_operations_counted_are_those_that_torch_counts_for_the_stock_model(local_group, tiny_model):
    policy, ids = load_policy(local_group, tiny_model("llama"), reference=None), list(range(3, 24))
    with policy.measuring(None) as metrics:
        policy.forward_backward([Group(ids[:1], [ids[1:]])], sft_loss)
    with FlopCounterMode(display=False) as counter:
        stock_model(tiny_model("llama"))(torch.tensor([ids[:-1]])).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    expected = (
        counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] * 21 / 40
    )  # eager attention fills the whole square
    counted = metrics["performance/model_tflops"] * 1e12 * metrics["timing/train/total_step_time"]
    assert counted == pytest.approx(expected, rel=1e-3)


def test_a_step_is_split_into_phases_and_a_trace_changes_no_result(tiny_model, tmp_path):
    logger = {"wandb_enabled": False, "profile_step": 2}
    traced = trained(local_config(tiny_model("llama"), tmp_path / "traced", logger=logger))
    last, phases = read_metrics(traced)[-1], ["reference_forward", "forward", "backward", "optimizer"]
    seconds = [last[f"timing/train/{name}"] for name in phases]
    assert 0 < min(seconds) < sum(seconds) < last["timing/train/total_step_time"]
    assert 0 < last["performance/utilization"] < 1
    first = next(record for record in read_metrics(traced) if record["step"] == 1)
    assert first["timing/train/packing"] > last["timing/train/packing"] == 0  # step 2's packs were made during step 1
    (trace,) = (traced / "profile").iterdir()
    assert trace.name == "step_2_rank_0.json"
    assert {*phases, "matmul_float32_float32"} <= {
        event.get("name") for event in json.loads(trace.read_text())["traceEvents"]
    }
    plain = trained(local_config(tiny_model("llama"), tmp_path / "plain"))
    assert read_metrics(plain)[-1]["train/grad_norm"] == last["train/grad_norm"]
