"""Whole jobs on the simulated GPU, beside the same jobs on the CPU."""

import functools
import gc

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.workers.refit import RefitWorker
from tests.support.marks import slow
from tests.support.resuming import assert_same_run, results, run, stopped_after
from tests.support.runs import DPO_LOSS, load_policy
from tests.support.tiny import random_pairs

ON_GPU = "cluster.gpus_per_node=1"
RECOMPUTING = "policy.dtensor_cfg.activation_checkpointing=true", "policy.dtensor_cfg.recomputed_layers=1"


def curve(folder, name):
    return [record[name] for record in results(folder) if name in record]


@pytest.mark.parametrize(
    ("algorithm", "precision", "tolerance"),
    [
        ("sft", "float32", 1e-5),
        ("sft", "bfloat16", 5e-3),
        slow("dpo", "float32", 1e-5),
        ("dpo", "bfloat16-mixed", 2e-2),
        ("grpo", "float32", 1e-4),
        ("rm", "float32", 1e-4),
    ],
)
def test_a_jobs_curves_are_the_cpus_within_rounding(tiny_model, tmp_path, ledger, algorithm, precision, tolerance):
    settings = f"precision={precision}", *RECOMPUTING
    on_cpu = run(algorithm, tiny_model("llama"), tmp_path / "cpu", *settings)
    assert not ledger.costs
    on_gpu = run(algorithm, tiny_model("llama"), tmp_path / "gpu", *settings, ON_GPU)
    assert {"attention", "head", "optimizer"} <= set(ledger.costs)
    assert "fsdp" not in ledger.costs
    assert len(curve(on_gpu, "train/loss")) == 9
    assert curve(on_gpu, "train/loss") == pytest.approx(curve(on_cpu, "train/loss"), rel=tolerance, abs=tolerance)
    assert curve(on_gpu, "train/grad_norm") == pytest.approx(curve(on_cpu, "train/grad_norm"), rel=5 * tolerance)
    if algorithm == "dpo":
        first, second, *_ = curve(on_gpu, "train/ref_logprob_max_abs_diff")
        assert first == 0 < second


def test_grpo_saves_and_resumes_to_the_bit_while_the_policy_is_offloaded(tiny_model, tmp_path):
    settings = ON_GPU, "grpo.max_num_steps=3", "loss_fn.reference_policy_kl_penalty=0.1"
    with stopped_after(2):
        run("grpo", tiny_model("llama"), tmp_path / "resumed", *settings)
    resumed, unbroken = (run("grpo", tiny_model("llama"), tmp_path / name, *settings) for name in ("resumed", "whole"))
    assert_same_run(resumed, unbroken)


def test_distillation_with_muon_is_the_cpus_and_ends_with_its_best_step_while_offloaded(tiny_model, tmp_path):
    settings = f"teacher.model_name={tiny_model('qwen3')}", "policy.generation.max_new_tokens=4", "precision=float32"
    settings += "policy.optimizer.name=muon", "distillation.early_stopping_patience=1", "distillation.val_period=1"
    settings += "checkpointing.metric_name=validation/num_valid_samples", "distillation.val_at_start=false"  # it ties
    on_cpu, on_gpu = (
        run("distillation", tiny_model("llama"), tmp_path / name, *settings, *more)
        for name, more in (("cpu", ()), ("gpu", (ON_GPU,)))
    )
    assert curve(on_gpu, "train/loss") == pytest.approx(curve(on_cpu, "train/loss"), rel=1e-3)
    assert len(curve(on_gpu, "train/loss")) == 2
    saved = load_file(on_gpu / "checkpoints/step_1/rank_0.safetensors")
    assert all(
        torch.equal(own, saved[f"weight/{name}"]) for name, own in load_file(on_gpu / "model/model.safetensors").items()
    )


def test_colocated_sides_take_turns_and_a_diagnosis_leaves_nothing(tiny_model, tmp_path, monkeypatch, capsys):
    held = {"load": [], "_new_batch": [], "run_batch": []}

    def watch(owner, method):
        real = getattr(owner, method)

        @functools.wraps(real)
        def watched(*arguments, **options):
            gc.collect()
            held[method].append(torch.cuda.memory_allocated() - before)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, method, watched)

    watch(TransformersEngine, "load")
    watch(TransformersEngine, "_new_batch")
    watch(RefitWorker, "run_batch")
    gc.collect()
    before = torch.cuda.memory_allocated()
    settings = "grpo.max_num_steps=3", "grpo.logprob_error_threshold=1.000001", "loss_fn.reference_policy_kl_penalty=0"
    folder = run("grpo", tiny_model("wide qwen2"), tmp_path / "run", ON_GPU, "precision=bfloat16", *settings)
    assert "The main cause is dtype" in capsys.readouterr().out

    weights = (folder / "model/model.safetensors").stat().st_size  # in bf16, as the engine has them
    assert max(held["load"]) < 0.05 * weights
    assert 0.9 * weights < min(held["_new_batch"]) <= max(held["_new_batch"]) < 1.1 * weights
    assert held["run_batch"][2] - held["run_batch"][1] < 0.05 * weights
    assert held["run_batch"][1] < 6.05 * weights  # fp32 at most, and two moments


def test_fp8_casts_each_weight_once_a_step_and_a_model(gpu_group, tiny_model, monkeypatch):
    policy = load_policy(gpu_group, tiny_model("llama"), "bfloat16", 64, checkpointing=True, fp8_cfg={"enabled": True})
    worker, cast_shapes = gpu_group.worker, []

    def counted(x, *arguments, cast=fp8_cuda.cast):
        cast_shapes.append(x.shape)
        return cast(x, *arguments)

    monkeypatch.setattr(fp8_cuda, "cast", counted)
    pairs = random_pairs(8)
    assert len(policy._plan(pairs)[0]) > 2
    for _ in range(2):
        cast_shapes.clear()
        policy.forward_backward(pairs, DPO_LOSS)
        policy.step(1e-3)
        keys_and_values = worker.models["policy"].lm.model.model.layers[0].self_attn.k_proj.weight.shape
        assert cast_shapes.count(keys_and_values) == 2 * 2 * 2  # two linears, layers and models
