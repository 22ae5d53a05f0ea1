import pytest
import torch
import torch.nn.functional as F

from nemo_rl_lite.ops import logprobs
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.widened import widened_linear


def leaves(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_matches_fp64(result, inputs, oracle):
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected, weights = oracle(*wide), torch.randn_like(result)
    got = (result, *torch.autograd.grad(result, inputs, weights))
    for a, b in zip(got, (expected, *torch.autograd.grad(expected, wide, weights.double())), strict=True):
        tolerance = 1e-5 if a.dtype == torch.float32 else 2**-8
        assert (a.double() - b).abs().max() <= tolerance * b.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.25, None), (1.0, 3.0), (2.0, 5.0)])
def test_chunked_head_matches_fp64(monkeypatch, dtype, scale, softcap):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(logprobs, "MIN_CHUNK_ROWS", 7)
    inputs, targets = leaves(dtype, (30, 16), (50, 16), (50,)), torch.randint(50, (30,))

    def oracle(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias) * scale
        return -F.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, targets, reduction="none")

    result = token_logprobs(*inputs, targets, LogitTransform(scale, softcap))
    assert result.dtype == torch.float32
    assert_matches_fp64(result, inputs, oracle)


def test_widened_linear_is_fp64_rounded_once_and_keeps_only_bf16():
    inputs, saved = leaves(torch.bfloat16, (2, 9, 64), (24, 64), (24,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        result = widened_linear(*inputs)
    assert {result.dtype, *saved} == {torch.bfloat16}
    assert_matches_fp64(result, inputs, F.linear)
