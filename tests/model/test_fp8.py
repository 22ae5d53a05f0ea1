"""FP8 on one worker. tests/cluster has its collective, and tests/ops its operators."""

import math

import pytest
import torch

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.model.transforms.fp8_scaling import HEADROOM, scales_for
from tests.algorithms.test_dpo import poisoned
from tests.support.marks import slow
from tests.support.oracle import drift, stock_loss_and_gradients
from tests.support.resuming import results, run, stopped_after
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs
from tests.support.two_models import flat_logprobs
from tests.support.watching import start_watching

FP8 = {"enabled": True}


@pytest.fixture
def load(local_group, tiny_model):
    def load(family="llama", precision="bfloat16-mixed", fp8=(), **settings):
        policy = load_policy(local_group, tiny_model(family), precision, fp8_cfg=FP8 | dict(fp8), **settings)
        return policy, local_group.worker.models["policy"].fp8.scaling

    return load


@pytest.mark.parametrize(
    ("family", "precision", "settings"),
    [
        *(("llama", precision, {}) for precision in PRECISIONS),
        ("llama", "bfloat16-mixed", {"checkpointing": True}),
        slow("llama", "bfloat16-mixed", {"checkpointing": True, "compile": True}),
        ("llama", "bfloat16", {"lora": {"enabled": True}}),
        *((family, "bfloat16-mixed", {}) for family in ("gpt2", "gemma2", "mixtral", "bamba", "falcon", "qwen3.5")),
    ],
    ids=str,
)
def test_reference_equals_policy(load, family, precision, settings):
    assert_exact_first_step(load(family, precision, **settings)[0])


@pytest.mark.parametrize(("family", "linears", "norms"), [("llama", 14, 3), ("gpt2", 8, 3), ("gemma2", 14, 3)])
def test_the_layers_products_are_fp8_and_the_heads_are_not(load, local_group, capsys, family, linears, norms):
    """The last MLP reads only some tokens of its norm's output, so that norm is not fused."""
    policy, _ = load(family, reference=None, tokens=4096)
    assert f"FP8: {linears} linears and {norms} fused norms" in capsys.readouterr().out
    start_watching(local_group.worker)
    policy.forward_backward(random_pairs(3), sft_loss)
    (watch := local_group.worker.watch).__exit__(None, None, None)
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    assert watch.scaled_products == {(e4m3, e4m3): linears, (e5m2, e4m3): 2 * linears}
    assert watch.calls["rms_norm_fp8"] + watch.calls["layer_norm_fp8"] == norms
    assert policy.precision_metrics["precision/layers/products_bits"] == 8
    assert policy.precision_metrics["precision/embeddings/products_bits"] == 16


def test_fusing_the_norms_changes_no_bit(load, local_group):
    def gradients(fused):
        policy, _ = load()
        fused or local_group.worker.models["policy"].fp8.fed_rows.clear()
        policy.forward_backward(random_pairs(4), DPO_LOSS)
        return torch.cat([p.grad.to_local().flatten() for p in local_group.worker.models["policy"].lm.parameters()])

    assert torch.equal(gradients(True), gradients(False))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_gradient_points_where_the_stock_one_does(load, local_group, tiny_model, family):
    (policy, _), groups = load(family, "float32"), random_pairs(12)
    model = drift(local_group.worker.models["policy"].lm.model)
    policy.forward_backward(groups, DPO_LOSS)
    _, stock = stock_loss_and_gradients(tiny_model(family), groups)
    got, want = (
        torch.cat([g.flatten() for g in side])
        for side in ((p.grad.to_local() for p in model.parameters()), stock.values())
    )
    assert 0.9 < torch.cosine_similarity(got, want, 0) < 0.9999
    assert got.norm().item() == pytest.approx(want.norm().item(), rel=0.1)


def test_scales_change_only_after_an_update_and_the_reference_keeps_the_first(load, local_group):
    (policy, scaling), groups = load(fp8={"amax_history_len": 2}), random_pairs(5)
    first = scaling.scales.clone()
    policy.evaluate(groups, DPO_LOSS)
    assert not scaling._amax.any()
    reference, histories = flat_logprobs(policy.reference, groups), []
    for _ in range(3):
        before = scaling.scales.clone()
        policy.forward_backward(groups, DPO_LOSS)
        assert torch.equal(scaling.scales, before)
        assert torch.equal(flat_logprobs(policy.reference, groups), reference)
        weights = [
            local_group.worker.models["policy"].lm.model.get_submodule(name).weight.to_local() for name in scaling.names
        ]
        weights = torch.stack([weight.bfloat16().abs().max().float() for weight in weights])
        policy.step(0.1)
        assert torch.equal(scaling.history[0, :, 1], weights)
        histories.append(scaling.history[0])
    assert torch.equal(scaling.history, torch.stack(histories[:0:-1]))
    assert not torch.equal(scaling.scales[:, :2], first[:, :2])


def test_a_recomputed_forward_records_nothing_more(load):
    def recorded(checkpointing):
        policy, scaling = load(checkpointing=checkpointing)
        policy.forward_backward(random_pairs(4), DPO_LOSS)
        return scaling._amax.tolist(), scaling.take_counts()

    assert recorded(True) == recorded(False)


def test_a_non_finite_step_leaves_the_history_alone(load):
    policy, scaling = load()
    policy.forward_backward(random_pairs(3), poisoned)
    assert not math.isfinite(policy.step(1e-2).grad_norm)
    assert not scaling.history.any()
    assert not scaling._amax.any()


def test_saturation_and_underflow_are_logged_and_pass(load, local_group):
    (policy, _), logged = load(reference=None), []
    mlp = local_group.worker.models["policy"].lm.model.model.layers[0].mlp
    mlp.up_proj.weight.detach().mul_(1e4)
    mlp.down_proj.weight.detach().mul_(1e-7)
    for _ in range(3):
        policy.forward_backward(random_pairs(4), sft_loss)
        logged.append(policy.step(0.0).metrics)
    share = (
        32 * 48 / sum(p.numel() for n, p in local_group.worker.models["policy"].lm.named_parameters() if "proj" in n)
    )
    assert logged[0]["fp8_saturation/weight"] == pytest.approx(share, rel=0.01)
    assert logged[0]["fp8_underflow/weight"] == pytest.approx(share, rel=0.01)
    assert logged[1]["fp8_saturation/input"] > logged[2]["fp8_saturation/input"] == 0
    assert logged[1]["fp8_saturation/weight"] == 0
    assert logged[1]["fp8_underflow/weight"] < 1e-3


@pytest.mark.parametrize("factor", [0.0, 1e-30, 1e8], ids=["zero", "tiny", "huge"])
@pytest.mark.parametrize("family", ["biased llama", "gpt2"])
def test_extreme_weights_and_ragged_packs_stay_finite(load, local_group, family, factor):
    policy, scaling = load(family, reference=None, tokens=1)
    for name in scaling.names[-2:]:  # in the MLP, since huge queries overflow attention in any dtype
        local_group.worker.models["policy"].lm.model.get_submodule(name).weight.detach().mul_(factor)
    for _ in range(3):
        metrics = (
            policy.forward_backward([Group([5], [[6]]), *random_pairs(3)], sft_loss).metrics | policy.step(0.0).metrics
        )
        assert all(map(math.isfinite, metrics.values()))
        assert (scaling.scales.isfinite() & (scaling.scales > 0)).all()


def test_a_scale_is_the_largest_power_of_two_that_leaves_the_headroom():
    amax = torch.logspace(-9, 9, 500)[:, None].expand(-1, 3)
    scales, largest = scales_for(amax, torch.ones(3)), torch.tensor([448, 448, 57344]) / torch.tensor(HEADROOM)
    assert (torch.frexp(scales).mantissa == 0.5).all()
    assert ((amax * scales <= largest) & (amax * scales * 2 > largest)).all()
    assert scales_for(torch.tensor([0.0, 1e-45, 3e38]), torch.full((3,), 4.0)).tolist() == [4.0, 2.0**60, 2.0**-60]


@pytest.mark.parametrize(("before", "after"), [("false", "true"), ("true", "false")])
def test_fp8_is_turned_on_or_off_at_a_resume(unbroken, tiny_model, tmp_path, capsys, before, after):
    with stopped_after(4):
        run("sft", tiny_model("llama"), tmp_path / "run", f"policy.fp8_cfg.enabled={before}")
    records = results(run("sft", tiny_model("llama"), tmp_path / "run", f"policy.fp8_cfg.enabled={after}"))
    assert ("its scales were measured anew" in capsys.readouterr().out) == (after == "true")
    assert records[5].get("train/fp8_saturation/gradient") == (0 if after == "true" else None)
    losses, wide = ([record["train/loss"] for record in run[1:]] for run in (records, results(unbroken("sft"))))
    assert wide != losses == pytest.approx(wide, rel=0.03)


def test_grpo_blames_fp8_for_its_gap_to_the_sampler(tiny_model, tmp_path, capsys):
    settings = "policy.fp8_cfg.enabled=true", "precision=float32", "grpo.max_num_steps=1"
    assert results(run("grpo", tiny_model("llama"), tmp_path / "run", *settings))[1]["train/kl_penalty"] == 0
    assert "The main cause is dtype. Try policy.fp8_cfg.enabled=false" in capsys.readouterr().out
