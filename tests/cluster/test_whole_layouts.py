"""Whole runs in several layouts, each on a Ray of its own."""

import shutil

import pytest

from tests.support.layouts import check_layout, cpu_workers, mesh
from tests.support.marks import long, slow
from tests.support.resuming import results, run, stopped_after

FP32 = "precision=float32"
TWO = "cluster.launcher=ray", "cluster.cpu_workers_per_node=2"
FOUR = "cluster.launcher=ray", "cluster.cpu_workers_per_node=4"
TP, CP = (f"policy.dtensor_cfg.{kind}_parallel_size=2" for kind in ("tensor", "context"))


def assert_same_but_for_rounding(got, want):
    for ours, theirs in zip(results(got), results(want), strict=True):
        for record in (ours, theirs):
            record.pop("train/sampler_mismatched_tokens", None)  # it counts differences in rounding
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


@pytest.mark.long
def test_a_checkpoint_from_two_workers_resumes_on_one_and_on_tp_2(unbroken, tiny_model, tmp_path):
    with stopped_after(4):
        run("dpo", tiny_model("llama"), tmp_path / "two", FP32, *TWO)
    assert (tmp_path / "two/checkpoints/step_4/rank_1.safetensors").exists()
    for name, layout in (("one", ()), ("tp", (*TWO, TP))):
        folder = run("dpo", tiny_model("llama"), shutil.copytree(tmp_path / "two", tmp_path / name), FP32, *layout)
        assert_same_but_for_rounding(folder, unbroken("dpo", FP32))


@pytest.mark.parametrize("layout", [long((*TWO, TP), id="tp"), slow((*FOUR, TP, CP), id="tp x cp")])
def test_grpo_refits_from_a_split_policy(unbroken, tiny_model, tmp_path, layout):
    settings = FP32, "grpo.max_num_steps=3", "policy.generation.top_k=100", "policy.generation.exact=false"
    folder = run("grpo", tiny_model("llama"), tmp_path / "run", *settings, *layout)
    assert max(record["train/token_mult_prob_error"] for record in results(folder)[1:]) < 1.0001
    assert_same_but_for_rounding(folder, unbroken("grpo", *settings))


@pytest.mark.slow
def test_data_context_and_tensor_parallelism_at_once(tiny_model):
    with cpu_workers(8) as workers:
        check_layout(workers, tiny_model("llama"), mesh(tp=2, cp=2))
