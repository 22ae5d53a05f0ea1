"""Our use of FlashAttention's varlen call, with a stand-in for it. tests/gpu has the real one."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from nemo_rl_lite.ops.attention import varlen_obstacle


def stand_in(bottom_right):
    signature = inspect.signature(varlen.varlen_attn)

    def attend(*arguments, **options):
        q, k, v, q_ends, k_ends, most_q, most_k = signature.bind(*arguments, **options).args
        assert (q_ends.dtype, k_ends.dtype, options["window_size"]) == (torch.int32, torch.int32, (-1, 0))
        assert (q_ends.diff().max(), k_ends.diff().max()) == (most_q, most_k)
        outputs = []
        for (a, b), (c, d) in zip(*(itertools.pairwise(ends.tolist()) for ends in (q_ends, k_ends)), strict=True):
            visible = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a) if bottom_right else 0)
            parts = (tensor.transpose(0, 1) for tensor in (q[a:b], k[c:d], v[c:d]))
            outputs.append(F.scaled_dot_product_attention(*parts, visible, scale=options["scale"]).transpose(0, 1))
        return torch.cat(outputs)

    return attend


@pytest.mark.parametrize(("bottom_right", "obstacle"), [(True, None), (False, "FlashAttention disagrees with it")])
def test_it_is_used_only_if_it_agrees_with_the_oracle(monkeypatch, bottom_right, obstacle):
    monkeypatch.setattr(varlen, "varlen_attn", stand_in(bottom_right))
    assert varlen_obstacle.__wrapped__(torch.device("cpu"), torch.bfloat16, 16) == obstacle


def test_a_device_that_it_cannot_run_on_is_an_obstacle():
    assert varlen_obstacle.__wrapped__(torch.device("cpu"), torch.bfloat16, 16).startswith("FlashAttention failed: ")
