"""Router replay on real vLLM."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

from nemo_rl_lite.utils.compat import vllm as vllm_compat
from nemo_rl_lite.utils.errors import InputError
from tests.generation.routes import (
    REPLAY,
    assert_stock_routes,
    errors_with_and_without_replay,
    overlapping_requests,
    save_mixture,
    stock_routes,
)
from tests.support.exactness import LORA, TURNS
from tests.support.forked import on_vllm
from tests.support.marks import long, slow
from tests.support.oracle import stock_model
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import ON_RAY, in_engines, take_step, watch_scheduler

pytestmark = pytest.mark.vllm

# A prefill in chunks that end inside a page, and a cache for two sequences.
CRAMPED = (
    "policy.max_total_sequence_length=128",
    "policy.generation.vllm_kwargs.max_num_batched_tokens=24",
    "policy.generation.vllm_kwargs.max_num_seqs=12",
    "policy.generation.vllm_kwargs.num_gpu_blocks_override=7",
)
ON_EXPERTS = LORA, "policy.dtensor_cfg.lora_cfg.target_experts=true"


def sample_across_a_refit(engine):
    """Negates the routers once a request has three tokens, and empties the cache as a refit does."""
    request = overlapping_requests()[0]
    inner = engine.llm.llm_engine
    inner.has_unfinished_requests = lambda: False
    engine.advance({0: request})
    del inner.has_unfinished_requests
    while vllm_compat.sampled_so_far(engine.llm)["0"] < 3:
        inner.step()
    (weights,) = engine.llm.apply_model(lambda model: dict(model.named_parameters()))
    for name, weight in weights.items():
        weight.data.mul_(-1 if name.endswith("gate.weight") else 1)
    engine._reset_cache()
    finished = {}
    while not finished:
        finished = engine.advance({}).finished
    return finished[0]


def sample_in_a_cramped_engine(grpo):
    in_engines(grpo, watch_scheduler)
    completions = grpo.sampler.generate(overlapping_requests(new_tokens=40))
    (seen,) = in_engines(grpo, lambda engine: copy.copy(engine.seen))
    (straddling,) = in_engines(grpo, sample_across_a_refit)
    return completions, seen, straddling


def test_the_routes_are_the_stock_models_however_they_are_scheduled(tiny_model, tmp_path):
    folder = save_mixture(tiny_model, tmp_path / "model")
    (completions, seen, done), _ = on_vllm(sample_in_a_cramped_engine, folder, tmp_path / "run", REPLAY, *CRAMPED)
    stock = stock_model(folder)
    assert min(seen["chunked prefills"], seen["cache hits"], seen["preemptions"]) > 0, seen
    assert_stock_routes(stock, overlapping_requests(), completions)

    prompt = overlapping_requests()[0].prompt
    before = stock_routes(stock, [*prompt, *done.tokens[:-1]])
    is_as_before = (np.sort(done.routes) == before).all(axis=(1, 2))
    assert is_as_before.tolist() == [index < len(prompt) + 2 for index in range(len(before))]


@pytest.mark.parametrize("settings", [long((), id="whole"), slow(ON_EXPERTS, id="with adapters of experts")])
def test_an_expert_parallel_policy_refits_vllm_and_replays_its_routes(tiny_model, tmp_path, settings):
    layout = "cluster.cpu_workers_per_node=2", "policy.dtensor_cfg.expert_parallel_size=2"
    buckets = "policy.generation.refit_bucket_mib=0.05"  # so that a layer's experts come in two
    config = grpo_config(tiny_model("wide qwen3 moe"), tmp_path, *ON_RAY, *layout, buckets, REPLAY, *TURNS, *settings)
    with start_grpo(config) as grpo:
        steps = [take_step(grpo) for _ in range(3)]
        in_engines(grpo, plant_other_experts)
        replayed, free = errors_with_and_without_replay(grpo)
        planted = grpo.step(4, list(grpo.job.dataset.train[:3]), 3e-3).metrics
    assert grpo.sampler.backend == "vllm"
    assert max(metrics["train/token_mult_prob_error"] for metrics in steps) < 1.0002
    assert max(metrics["train/router_mismatch_fraction"] for metrics in steps) < 1e-3
    assert steps[-1]["train/kl_penalty"] > 1e-3
    assert replayed < 1e-4 < 0.1 < free
    assert planted["train/token_mult_prob_error"] < 1.0002
    assert planted["train/router_mismatch_fraction"] > 0.4


def plant_other_experts(engine):
    """Makes vLLM choose each token's two least likely experts, with the weights that its router gives them."""

    def least_likely(hidden_states, router_logits, *_, **__):
        logits, chosen = router_logits.topk(2, largest=False)
        return logits.float().softmax(-1), chosen.int()

    (modules,) = engine.llm.apply_model(lambda model: list(model.modules()))
    for module in modules:
        if hasattr(module, "router"):
            module.router._compute_routing = least_likely


def two_steps(grpo):
    return [take_step(grpo) for _ in range(2)]


def test_adapters_of_experts_are_merged_and_the_run_says_so(tiny_model, tmp_path):
    steps, printed = on_vllm(two_steps, tiny_model("wide qwen3 moe"), tmp_path, REPLAY, *ON_EXPERTS)
    assert steps[-1]["train/token_mult_prob_error"] < 1.0002
    assert steps[-1]["train/kl_penalty"] > 1e-3
    assert "merges the adapters into the weights, since vLLM gets no adapters of experts" in printed


@pytest.mark.slow
def test_a_model_with_only_sliding_windows_must_do_without_the_prefix_cache(tiny_model, tmp_path):
    folder = save_mixture(tiny_model, tmp_path / "model")
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_sliding_window": True, "sliding_window": 8}))
    with pytest.raises(InputError, match=r"no full attention needs .*enable_prefix_caching=false"):
        on_vllm(two_steps, folder, tmp_path / "run", REPLAY)
