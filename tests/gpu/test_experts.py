"""Mixtures of experts on a real device."""

import pytest
import torch

from nemo_rl_lite.ops.grouped_linear import grouped_linear
from tests.support.runs import assert_exact_first_step, load_policy


@pytest.mark.parametrize("counts", [[5, 0, 131, 1], [0, 0, 0, 0]], ids=["uneven", "no rows"])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmuls_match_fp64_and_an_empty_group_has_no_gradient(device, counts, transposed):
    torch.manual_seed(0)
    weight = torch.randn(4, 64, 40).mT if transposed else torch.randn(4, 40, 64)
    inputs = [tensor.bfloat16() for tensor in (torch.randn(sum(counts), 64), weight, torch.randn(4, 40))]
    dy = torch.randn(sum(counts), 40).bfloat16()

    x, weight, bias = wide = [tensor.double().requires_grad_() for tensor in inputs]
    expected = torch.cat([rows @ weight[group].T + bias[group] for group, rows in enumerate(x.split(counts))])
    ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    y = grouped_linear(*ours, torch.tensor(counts, device=device))
    gradients = torch.autograd.grad(y, ours, dy.to(device))
    for got, want in zip((y, *gradients), (expected, *torch.autograd.grad(expected, wide, dy.double())), strict=True):
        assert (got.cpu() - want).norm() <= 0.01 * want.norm()
    assert not gradients[1][1].any()


@pytest.mark.parametrize(("family", "has_adapters"), [("qwen3 moe", False), ("qwen3 moe", True), ("gpt_oss", False)])
def test_a_mixture_is_exact_on_grouped_matmuls(group, device, tiny_model, capsys, family, has_adapters):
    if has_adapters:
        pytest.importorskip("peft")
    settings = {"lora": {"enabled": has_adapters, "target_experts": True}, "router_aux_loss_coef": 0.01}
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16-mixed", checkpointing=True, **settings))
    assert ("; grouped matmuls" in capsys.readouterr().out) == (device == "cuda")
