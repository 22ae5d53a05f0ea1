"""Recurrent layers and attention sinks under tensor and context parallelism, on two workers."""

import json
import shutil

import pytest

from tests.support.layouts import mesh, whole_gradients
from tests.support.marks import slow
from tests.support.oracle import assert_gradients_close, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import nested_pairs

TP, CP = mesh(tp=2), mesh(cp=2)


def assert_stock_gradients(workers, folder, **settings):
    groups, policy = nested_pairs(), load_policy(workers, folder, tokens=1000, **settings)
    workers.apply(lambda w: [p.detach().mul_(1.05) is None for p in w.models["policy"].lm.parameters()])
    loss, expected = stock_loss_and_gradients(folder, groups)
    assert policy.forward_backward(groups, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close(whole_gradients(workers), expected)


@pytest.mark.parametrize(
    ("family", "sizes", "checkpointing"),
    [
        ("qwen3.5", CP, True),
        ("qwen3.5", TP, False),
        ("bamba", CP, False),  # one group of B and C for both ranks
        ("gpt_oss", CP, False),
        slow("nemotron h", CP, True),
        slow("qwen3 next", TP, True),
        slow("qwen3.5 moe", CP, False),
    ],
    ids=str,
)
def test_families_give_the_stock_gradients(workers, tiny_model, family, sizes, checkpointing):
    assert_stock_gradients(workers, tiny_model(family), mesh=sizes, checkpointing=checkpointing)


def test_a_rank_takes_the_sinks_of_its_own_heads(workers, tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model("gpt_oss"), tmp_path / "model")
    styles = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
    plan = {f"layers.*.self_attn.{name}": style for name, style in styles.items()}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"base_model_tp_plan": plan}))
    assert_stock_gradients(workers, str(folder), mesh=TP)
    assert "8 linears split" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3.5", TP), ("qwen3.5", CP), ("nemotron h", CP), ("gpt_oss", CP)], ids=str
)
def test_the_reference_equals_the_policy(workers, tiny_model, family, sizes):
    assert_exact_first_step(load_policy(workers, tiny_model(family), "bfloat16-mixed", mesh=sizes))
