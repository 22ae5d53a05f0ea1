"""SwiGLU, RoPE, the head's log-softmax, AdamW and the FP8 cast on the device, against fp64 and stock code."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops import logprobs
from nemo_rl_lite.ops.adamw import adamw_step, join, sum_of_squares
from nemo_rl_lite.ops.backends import cuda
from nemo_rl_lite.ops.elementwise import can_rope, rope, swiglu
from nemo_rl_lite.ops.fp8 import FORWARD, GRADIENT, quantize, quantize_and_transpose, transpose
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.sampling import Sampling
from tests.support.fp8_ops import assert_same_results
from tests.support.operators import assert_near, both_ways, noise

DTYPES = [torch.float32, torch.bfloat16]
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """So that a kernel's loop over a tensor goes round more than once."""
    monkeypatch.setattr(cuda, "_MAX_BLOCKS", 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_swiglu_is_near_fp64(device, size, dtype):
    gate, up = noise((211, 101), (211, 101))
    inputs = (gate * size).to(dtype), up.to(dtype)
    exact = both_ways(lambda gate, up: F.silu(gate) * up, inputs, torch.float64)
    assert_near(both_ways(swiglu, inputs, dtype, device), exact, TOLERANCE[dtype])


def test_swiglu_takes_unaligned_rows_and_passes_nan_on(device):
    gate, up = (tensor.to(device)[1:] for tensor in noise((100,), (100,)))
    gate[7] = torch.nan
    torch.testing.assert_close(swiglu(gate, up), F.silu(gate) * up, equal_nan=True)


@pytest.mark.parametrize(("dtype", "angles"), [DTYPES[:1] * 2, DTYPES[1:] * 2, DTYPES[::-1]], ids=str)
@pytest.mark.parametrize("width", [2, 44, 128])
def test_rope_has_the_stock_bits(gpu, width, dtype, angles):
    x, cos, sin = noise((1, 3, 150, width), (1, 150, width), (1, 150, width))
    cos, sin = cos.to(angles), sin.to(angles)
    there = cos.to(gpu), sin.to(gpu)
    assert can_rope(x.to(gpu, dtype), *there)
    ours = both_ways(lambda x: rope(x, *there), [x], dtype, gpu)
    stock = both_ways(lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0].to(dtype), [x], dtype)
    assert torch.equal(ours[0], stock[0])
    if dtype == angles:
        assert torch.equal(ours[1], stock[1])
    else:  # autograd rounds each of the gradient's two terms, and we round their sum
        assert_near(ours, stock, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocabulary", [1, 17, 2048, 50_001])
def test_the_head_is_near_fp64(device, monkeypatch, vocabulary, dtype):
    monkeypatch.setattr(logprobs, "GPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(logprobs, "MIN_CHUNK_ROWS", 4)
    inputs = [tensor.to(dtype) for tensor in noise((9, 8), (vocabulary, 8))]
    targets = torch.arange(9) * 7919 % vocabulary

    def ours(hidden, weight):
        return token_logprobs(hidden, weight, None, targets.to(device), LogitTransform()).logprobs

    exact = both_ways(lambda h, w: -F.cross_entropy(h @ w.T, targets, reduction="none"), inputs, torch.float64)
    results = both_ways(ours, inputs, dtype, device)
    assert_near(results[:1], exact[:1])
    assert_near(results[2:], exact[2:], TOLERANCE[dtype])

    # The input's gradient is a matmul's sum over the whole vocabulary, which some BLAS libraries add up one by one.
    def stock(hidden, weight):
        chunks = zip(hidden.split(4), targets.to(device).split(4), strict=True)
        return torch.cat([-F.cross_entropy(rows @ weight.T, own, reduction="none") for rows, own in chunks])

    stock_error = (both_ways(stock, inputs, torch.float32, device)[1] - exact[1]).abs().max()
    usual = TOLERANCE[dtype] * exact[1].abs().max().clamp(min=1)
    assert (results[1] - exact[1]).abs().max() <= max(usual, 1.5 * stock_error)


def test_the_filtered_head_agrees_with_the_cpus(device):
    inputs, targets = noise((9, 8), (3000, 8), (3000,)), torch.arange(9) * 313

    def scored(hidden, weight, bias):
        transform, sampling = LogitTransform(0.5, 30.0), Sampling(0.7, 0.9, 40)
        scores = token_logprobs(hidden, weight, bias, targets.to(hidden.device), transform, sampling)
        return torch.stack([scores.logprobs, scores.filtered])

    assert_near(both_ways(scored, inputs, device=device), both_ways(scored, inputs), 1e-5)


def test_a_target_outside_the_vocabulary_scores_nan(gpu):
    hidden, weight = (tensor.to(gpu) for tensor in noise((3, 8), (20, 8)))
    scores = token_logprobs(hidden, weight, None, torch.tensor([-1, 19, 20], device=gpu), LogitTransform())
    assert scores.logprobs.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_adamw_follows_torchs_in_fp64(device, dtype):
    weight, *gradients = (tensor.to(dtype) for tensor in noise(*[(70_003,)] * 4))
    exact, config = weight.double(), AdamWConfig(weight_decay=0.1, betas=(0.8, 0.95))
    optimizer = torch.optim.AdamW([exact], lr=1e-3, betas=config.betas, weight_decay=0.1)
    weight = weight.to(device)
    state = {name: torch.zeros_like(weight, dtype=torch.float32) for name in ("mean", "mean_square")}
    state["step"] = torch.zeros(())
    if dtype == torch.bfloat16:
        state["remainder"] = torch.zeros_like(weight, dtype=torch.int16)
    for gradient in gradients:
        exact.grad, before = gradient.double() * 0.5, weight.clone()
        optimizer.step()
        assert adamw_step(weight, gradient.to(device), state, config, 1e-3, 0.5) == weight.ne(before).sum() > 0
    unrounded = join(weight, state["remainder"]) if "remainder" in state else weight
    assert_near([unrounded.cpu()], [exact], 3e-7)
    assert sum_of_squares(weight).item() == pytest.approx(weight.double().square().sum().item(), rel=1e-13)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fp8", [FORWARD, GRADIENT], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (16, 32), (131, 67), (256, 384), (5, 700)], ids=str)
def test_the_cast_and_its_transpose_have_the_cpus_bits(device, shape, fp8, dtype):
    x = (noise(shape)[0] * torch.logspace(4, -9, shape[1])).to(dtype)  # so that some saturate and some underflow
    scale = torch.tensor(32.0)
    cast, transposed = quantize_and_transpose(x.to(device), scale.to(device), fp8)
    expected = quantize(x, scale, fp8)
    assert_same_results(cast, expected)
    padded = F.pad(expected.data.view(torch.uint8).T, (0, -len(x) % 16)).view(fp8)
    assert_same_results([transposed, transpose(cast.data)], [padded, padded])
