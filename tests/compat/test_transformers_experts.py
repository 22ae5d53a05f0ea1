"""Checks the use of transformers' private APIs for fused experts against the installed transformers."""

import torch

from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.utils.compat.transformers_experts import apply_gate
from tests.support.oracle import stock_model


def test_apply_gate(tiny_model):
    experts, _ = find_experts(stock_model(tiny_model("mixtral"))).values()
    gate, up = torch.randn(2, 3, 5)
    assert torch.equal(apply_gate(experts, torch.cat([gate, up], 1)), torch.nn.functional.silu(gate) * up)
