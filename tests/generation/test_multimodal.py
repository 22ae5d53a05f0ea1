"""GRPO on the text of multimodal checkpoints, and on Qwen3.5's recurrent layers, with both engines."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.utils.errors import InputError
from tests.generation.routes import REPLAY, stock_routes
from tests.support.exactness import LORA
from tests.support.forked import on_vllm
from tests.support.marks import long, slow
from tests.support.multimodal import save_tiny_wrapper, stock_wrapper
from tests.support.oracle import stock_logprobs
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import NOT_EXACT, in_engines, take_step, watch_scheduler

BF16 = "precision=bfloat16"
ADDED_TOKENS = "policy.tokenizer.add_tokens=[" + ",".join(f"token{number}" for number in range(99)) + "]"
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_EXPERTS = {"moe_intermediate_size": 96}  # no matrix is square, since only its shape tells whether it is transposed
FOR_VLLM = {"qwen3.5": _DELTA, "qwen3.5 moe": _DELTA | _EXPERTS, "qwen3-vl moe": _EXPERTS | {"norm_topk_prob": True}}
# The last is over two of vLLM's pages, so that its second sampling starts from a cached recurrent state.
REQUESTS = [Request([3 + index % 300 for index in range(length)], 0, 12) for length in (1, 70, 700)]


def sample_and_step(grpo):
    routes_from = 0 if grpo.config.policy.router_replay.enabled else None
    requests = [replace(request, routes_from=routes_from) for request in REQUESTS]
    completions = grpo.sampler.generate(requests) + grpo.sampler.generate(requests)
    return completions, [take_step(grpo) for _ in range(2)], grpo.is_exact


def sample_and_step_with_cache_hits(grpo):
    in_engines(grpo, watch_scheduler)
    result = sample_and_step(grpo)
    assert in_engines(grpo, lambda engine: engine.seen["cache hits"]) != [0]
    return result


def assert_follows_the_policy(folder, result, settings):
    completions, steps, _ = result
    tolerance = 0.03 if BF16 in settings else 2e-4
    assert max(metrics["train/token_mult_prob_error"] for metrics in steps) < 1 + tolerance
    assert steps[-1]["train/kl_penalty"] > 5e-3  # so the weights have moved by far more
    if ADDED_TOKENS in settings:
        return
    stock = stock_wrapper(folder)
    for request, done in zip(REQUESTS * 2, completions, strict=True):
        expected = stock_logprobs(stock, request.prompt, done.tokens.tolist())
        errors = (torch.tensor(done.logprobs) - expected).abs()
        if REPLAY in settings:  # in bf16 a few tokens get other experts than the stock model gives them
            routes = stock_routes(stock, [*request.prompt, *done.tokens[:-1]])
            agree = (np.sort(done.routes) == routes).all(axis=(1, 2))
            assert agree.mean() > 0.8
            errors = errors[torch.from_numpy(agree[-len(errors) :])]
        assert errors.mean() < tolerance


@pytest.mark.parametrize(
    ("family", "settings", "is_exact"),
    [
        ("qwen3.5", (), False),
        ("qwen3-vl", (NOT_EXACT,), False),
        ("gemma3", (), True),
        ("mistral3", (LORA,), True),
        slow("qwen3-vl", (), True),
        slow("gemma3", (NOT_EXACT, LORA), False),
        slow("mistral3", (NOT_EXACT,), False),
        slow("qwen3-vl moe", (REPLAY,), False),
    ],
    ids=str,
)
def test_the_built_in_sampler_follows_the_policy(tmp_path, family, settings, is_exact):
    folder = save_tiny_wrapper(family, tmp_path / "model")
    with start_grpo(grpo_config(folder, tmp_path / "run", *settings)) as grpo:
        result = sample_and_step(grpo)
    assert_follows_the_policy(folder, result, settings)
    assert grpo.is_exact == is_exact


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "settings", "is_exact"),
    [
        ("qwen3.5", (BF16,), False),
        long("qwen3-vl", (), True),
        long("gemma3", (NOT_EXACT,), False),
        long("mistral3", (NOT_EXACT, LORA), False),
        slow("qwen3.5", (BF16, LORA), False),
        slow("qwen3.5 moe", (BF16, REPLAY), False),
        slow("qwen3-vl", (NOT_EXACT, ADDED_TOKENS), False),
        slow("qwen3-vl moe", (REPLAY,), False),
        slow("gemma3", (ADDED_TOKENS,), True),
    ],
    ids=lambda value: str(value)[:50],
)
def test_vllm_follows_the_policy(tmp_path, family, settings, is_exact):
    folder = save_tiny_wrapper(family, tmp_path / "model", **FOR_VLLM.get(family, {}))
    length = "policy.max_total_sequence_length=720"
    result, _ = on_vllm(sample_and_step_with_cache_hits, folder, tmp_path / "run", length, *settings)
    assert_follows_the_policy(folder, result, settings)
    assert result[2] == is_exact


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "sizes", "precision", "reason"),
    [
        ("qwen3.5", _DELTA, "float32", "takes no float32"),
        ("qwen3.5", {}, "bfloat16", "heads both of 64 or 128"),
        ("qwen3.5 moe", _DELTA, "bfloat16", "pads experts of width 48"),
    ],
)
def test_auto_says_why_vllm_cannot_run_a_model_and_vllm_is_refused(tmp_path, capsys, family, sizes, precision, reason):
    folder = save_tiny_wrapper(family, tmp_path / "model", **sizes)
    settings = "cluster.launcher=ray", f"precision={precision}"
    assert prepare_run(grpo_config(folder, tmp_path / "run", *settings)).algorithm.engine_spec.backend == "transformers"
    assert reason in " ".join(capsys.readouterr().out.split()).partition("Sampler: transformers, since")[2]
    with pytest.raises(InputError, match=f"backend=vllm, but .*{reason}"):
        prepare_run(grpo_config(folder, tmp_path / "new", *settings, "policy.generation.backend=vllm"))
