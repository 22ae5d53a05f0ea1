import pytest
import torch
import torch.nn.functional as F
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nemo_rl_lite.ops import logprobs
from nemo_rl_lite.ops.linear import wide_linear
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.sampling import Sampling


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

    result = token_logprobs(*inputs, targets, LogitTransform(scale, softcap)).logprobs
    assert result.dtype == torch.float32
    assert_matches_fp64(result, inputs, oracle)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(0.6), Sampling(1.5, top_k=5), Sampling(1, 0.8), Sampling(2, 0.7, 9), Sampling(top_k=99)],
    ids=str,
)
def test_tempered_and_filtered_logprobs_match_transformers_warpers(monkeypatch, sampling):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(logprobs, "MIN_CHUNK_ROWS", 7)
    inputs, targets = leaves(torch.float32, (60, 4), (50, 4)), torch.randint(50, (60, 1))
    scores = token_logprobs(*inputs, None, targets[:, 0], LogitTransform(1.0, 6.0), sampling)

    def oracle(hidden, weight):
        logits = 6 * (hidden @ weight.T / 6).tanh() / sampling.temperature
        dropped = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 50)(None, logits)).isinf()
        assert torch.equal(scores.missed, dropped.gather(1, targets)[:, 0])
        filtered = logits.masked_fill(dropped.scatter(1, targets, False), -torch.inf)
        return torch.cat([values.log_softmax(1).gather(1, targets)[:, 0] for values in (logits, filtered)])

    assert_matches_fp64(torch.cat([scores.logprobs, scores.filtered]), inputs, oracle)
    assert scores.missed.any() == (sampling.top_p < 1 or sampling.top_k == 5)


def test_wide_linear_is_fp64_rounded_once_and_keeps_only_bf16():
    inputs, saved = leaves(torch.bfloat16, (2, 9, 64), (24, 64), (24,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        result = wide_linear(*inputs)
    assert {result.dtype, *saved} == {torch.bfloat16}
    assert_matches_fp64(result, inputs, F.linear)
