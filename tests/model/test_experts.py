"""Mixtures of experts on one worker: grouped matmuls, LoRA, the auxiliary loss and router replay."""

import pytest
import torch
from peft import PeftModel

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.expert_settings import check_expert_settings
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.routing.choice import Choice
from nemo_rl_lite.utils.errors import InputError
from tests.support.experts import assert_routes_are_replayed, assert_stock_auxiliary_loss, with_idle_experts
from tests.support.layouts import assert_stock_loss_and_gradients
from tests.support.oracle import stock_dpo_loss, stock_model
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

LORA = {"enabled": True, "dim": 3, "target_experts": True}


def test_idle_experts_get_a_zero_gradient_and_are_counted(local_group, tiny_model, tmp_path):
    folder = with_idle_experts(tiny_model("gpt_oss"), tmp_path / "idle")
    assert_stock_loss_and_gradients(local_group, folder)
    metrics = load_policy(local_group, folder).evaluate(random_pairs(3), DPO_LOSS)
    assert [metrics[f"expert_{name}"] for name in ("load_max", "load_min", "unused_fraction")] == [2, 0, 0.5]
    assert "router_aux_loss" not in metrics


@pytest.mark.parametrize("precision", PRECISIONS)
def test_reference_equals_policy_with_adapters_and_the_auxiliary_loss(local_group, tiny_model, precision):
    folder = tiny_model("qwen3 moe")
    assert_exact_first_step(load_policy(local_group, folder, precision, lora=LORA, router_aux_loss_coef=0.01))


@pytest.mark.parametrize("family", ["qwen3 moe", "gpt_oss"])
def test_adapters_on_experts_merge_and_load_in_peft(local_group, tiny_model, tmp_path, family):
    folder, groups = tiny_model(family), random_pairs(5)
    policy = load_policy(local_group, folder, lora=LORA)
    for _ in range(2):
        policy.forward_backward(groups, DPO_LOSS)
        policy.step(3e-3)
    loss = policy.evaluate(groups, DPO_LOSS)["loss"]
    policy.export(tmp_path)
    base, merged = stock_model(folder), stock_model(tmp_path)
    for before, after in zip(base.model.layers, merged.model.layers, strict=True):
        for name in ("gate_up_proj", "down_proj"):
            update = getattr(after.mlp.experts, name) - getattr(before.mlp.experts, name)
            assert torch.linalg.matrix_rank(update, rtol=1e-3).tolist() == [3] * 4
    for model in (merged, PeftModel.from_pretrained(stock_model(folder), tmp_path / "adapter")):
        assert stock_dpo_loss(model, base, groups).item() == pytest.approx(loss, abs=1e-5)


def test_start_up_says_that_experts_have_no_adapters_unless_asked(local_group, tiny_model, capsys):
    load_policy(local_group, tiny_model("qwen3 moe"), lora={"enabled": True})
    assert "the experts have none (see target_experts)" in capsys.readouterr().out


@pytest.mark.parametrize(("tokens", "checkpointing"), [(1, False), (4096, True)])
def test_the_auxiliary_loss_is_the_stock_one_however_it_is_packed(local_group, tiny_model, tokens, checkpointing):
    folder = tiny_model("qwen3 moe")
    metrics, counts = assert_stock_auxiliary_loss(local_group, folder, tokens=tokens, checkpointing=checkpointing)
    if tokens == 1:  # or the system prompt's tokens are routed, and counted, only once
        assert metrics["expert_load_max"] == pytest.approx((counts / counts.mean(1, keepdim=True)).max().item())


def test_the_auxiliary_loss_evens_the_load(local_group, tiny_model):
    def load_after(coefficient):
        policy = load_policy(local_group, tiny_model("qwen3 moe"), reference=None, router_aux_loss_coef=coefficient)
        groups = [Group([5] * 20, [[6] * 5 + group.continuations[0]]) for group in random_pairs(6)]
        for _ in range(10):
            metrics = policy.forward_backward(groups, sft_loss).metrics
            policy.step(3e-3)
        return metrics["router_aux_loss"]

    assert load_after(10.0) < load_after(1e-9) - 0.2


@pytest.mark.parametrize("settings", [{"checkpointing": True}, {"router_aux_loss_coef": 1e-12}], ids=str)
def test_routes_are_replayed(local_group, tiny_model, settings):
    got, want = assert_routes_are_replayed(local_group, tiny_model("qwen3 moe"), **settings)
    assert 0 < got[0] < got[1] <= want[1]
    if "router_aux_loss_coef" in settings:  # the last layer then runs at every token
        assert got == want


def test_a_router_with_groups_and_sigmoids_follows_the_routes():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    config = DeepseekV3Config(hidden_size=16, n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2)
    router, x, routes = DeepseekV3TopkRouter(config), torch.randn(5, 16), torch.tensor([[0, 7]] * 5)
    torch.nn.init.normal_(router.weight)
    with Choice(8, routes) as choice:
        logits, weights, chosen = router(x)
    scores = logits.sigmoid()
    assert torch.equal(chosen, routes)
    assert choice.was_followed(chosen)
    assert choice.mismatches().tolist() == [5, 5]  # it chooses within one group
    torch.testing.assert_close(weights, 2.5 * scores[:, [0, 7]] / scores[:, [0, 7]].sum(1, keepdim=True))
    torch.testing.assert_close(choice.probabilities(), scores / scores.sum(1, keepdim=True))


def test_a_router_that_chooses_in_another_way_is_refused(local_group, tiny_model):
    policy = load_policy(local_group, tiny_model("phimoe"), router_aux_loss_coef=0.1)
    with pytest.raises(InputError, match="need a router that chooses with one top-k"):
        policy.evaluate(random_pairs(2), DPO_LOSS)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"router_aux_loss_coef": 0.1}, "router_aux_loss_coef needs a model with .* llama has none"),
        ("llama", {"dtensor_cfg": {"lora_cfg": LORA}}, "target_experts needs a model with"),
        ("llama", {"dtensor_cfg": {"expert_parallel_size": 2}}, "expert_parallel_size needs a model with"),
        ("mixtral", {"dtensor_cfg": {"expert_parallel_size": 3}}, "6 worker.* 4 experts. These sizes do: 1, 2$"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tiny_model, family, settings, message):
    with pytest.raises(InputError, match=message):
        check_expert_settings(PolicyConfig(**settings), load_model_config(tiny_model(family)), 6)
