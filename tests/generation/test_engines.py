"""Tests both backends on their own models, as real Ray actors, refitted from two policy workers.

Each backend starts once. Every test begins from the initial weights and optimizer, and undoes its own faults.
"""

import random
from contextlib import contextmanager

import pytest
import torch

from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.utils.errors import RunError
from tests.support.marks import long
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import ON_RAY, in_engines, take_step, transport_of
from tests.support.tiny import tiny_tokenizer

PROMPT = list(range(3, 80))  # over two of vLLM's cache blocks
STOP = "e"


@pytest.fixture(scope="module", params=[pytest.param("vllm", marks=pytest.mark.vllm), long("transformers")])
def started(request, tiny_model, tmp_path_factory):
    """Yields a started GRPO, and the files of its initial state."""
    settings = [
        f"policy.generation.backend={request.param}",
        f"policy.generation.stop_strings=[{STOP}]",
        f"policy.generation.cpu_replicas={1 if request.param == 'vllm' else 2}",
        "policy.generation.refit_bucket_mib=0.02",
        "policy.generation.exact=false",
        "policy.generation.vllm_kwargs.max_num_batched_tokens=48",  # so that most prefills are chunked
        "policy.generation.vllm_kwargs.max_num_seqs=48",
        "cluster.cpu_workers_per_node=2",
    ]
    initial = tmp_path_factory.mktemp("initial")
    with start_grpo(grpo_config(tiny_model("wide llama"), tmp_path_factory.mktemp("run"), *ON_RAY, *settings)) as grpo:
        grpo.policy.begin_save(initial)
        grpo.policy.save_outcomes(wait=True)
        yield grpo, sorted(initial.iterdir())


@pytest.fixture
def grpo(started):
    """Returns the shared GRPO as it was before its first step."""
    grpo, initial_files = started
    grpo.policy.restore(initial_files)
    assert grpo.sampler.refit(version=0) == []
    grpo.sampling = PLAIN
    take_step.steps[grpo] = 0
    return grpo


@contextmanager
def replaced_in_engines(grpo, owner_of, method, wrap):
    """Replaces a method of `owner_of(engine)` with `wrap(original)` in every engine, for the length of the block."""

    def replace(engine):
        owner = owner_of(engine)
        setattr(owner, method, wrap(getattr(owner, method)))

    in_engines(grpo, replace)
    try:
        yield
    finally:
        in_engines(grpo, lambda engine: delattr(owner_of(engine), method))


@pytest.mark.parametrize(
    "sampling", [Sampling(0.6), Sampling(1.5), Sampling(0.9, 0.8), Sampling(1.2, 0.9, 20)], ids=str
)
def test_the_sampler_agrees_with_the_trainer_across_refits(grpo, sampling):
    grpo.sampling = sampling
    for _ in range(3):
        metrics = take_step(grpo)
        assert metrics["train/grad_norm"] > 0
        assert 1 <= metrics["train/token_mult_prob_error"] < 1.0002
        assert metrics["train/sampling_importance_ratio"] == pytest.approx(1, abs=2e-4)
        assert metrics["train/filtered_token_misses"] == metrics["train/weight_version_lag"] == 0
    assert metrics["train/kl_penalty"] > 1e-3  # so the weights have moved, far more than the error


def test_logprobs_are_those_of_the_exported_model_whatever_its_generation_config(grpo, tmp_path):
    grpo.sampler.generate([Request(PROMPT, 0, 1)])  # fills the cache
    take_step(grpo)
    grpo.policy.export(tmp_path)
    model = stock_model(tmp_path)
    requests = [Request(PROMPT[: 77 - seed % 5], seed, 12) for seed in range(30)]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.top_k == 2
    completions = grpo.sampler.generate(requests)
    for request, completion in zip(requests, completions, strict=True):
        tokens = completion.tokens.tolist()
        expected = stock_logprobs(model, request.prompt, tokens)
        assert completion.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        texts = [tiny_tokenizer().decode(ids) for ids in (tokens[:-1], tokens)]
        assert completion.text == texts[0 if tokens[-1] == 2 else 1]
        assert STOP not in texts[0]
        assert completion.truncated == (STOP not in texts[1] and completion.tokens[-1] != 2)
        assert len(completion.tokens) == 12 or not completion.truncated
    assert {completion.truncated for completion in completions} == {False, True}


def test_tokens_come_as_often_as_their_logprobs_say(grpo):
    completions = grpo.sampler.generate([Request([5, 6], seed, 1, Sampling(2.0, top_k=4)) for seed in range(1500)])
    chances = {completion.tokens[0]: torch.tensor(completion.logprobs[0]).exp().item() for completion in completions}
    assert len(chances) == 4
    assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
    for token, chance in chances.items():
        assert sum(completion.tokens[0] == token for completion in completions) / 1500 == pytest.approx(
            chance, abs=0.05
        )


def test_a_request_depends_on_its_seed_and_not_on_its_batch_or_replica(grpo):
    requests = [Request(PROMPT[: 5 + seed % 3], seed, 8, Sampling(2.0)) for seed in range(12)]
    first = [completion.tokens.tolist() for completion in grpo.sampler.generate(requests)]  # by seed
    assert len(set(map(tuple, first))) >= 11
    for some in (random.Random(0).sample(requests, 7), requests[-1:]):
        again = grpo.sampler.generate(some)
        assert [completion.tokens.tolist() for completion in again] == [first[request.seed] for request in some]


def test_requests_in_one_batch_keep_their_own_sampling(grpo):
    samplings = [Sampling(temperature=0), Sampling(2.0, top_k=3), Sampling(0.7, 0.8)]
    requests = [Request(PROMPT[:9], seed, 8, samplings[seed % 3]) for seed in range(12)]
    mixed = grpo.sampler.generate(requests)
    for first in range(3):
        for together, apart in zip(mixed[first::3], grpo.sampler.generate(requests[first::3]), strict=True):
            assert together.tokens.tolist() == apart.tokens.tolist()
            assert together.logprobs.tolist() == pytest.approx(apart.logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("skipped", ["model.layers.1.self_attn.k_proj.weight", "model.embed_tokens.weight"])
def test_a_skipped_tensor_stops_the_run_and_is_named(grpo, skipped):
    def skipping(receive):
        return lambda bucket: {name: tensor for name, tensor in receive(bucket).items() if name != skipped}

    with replaced_in_engines(grpo, transport_of, "receive", skipping):
        with pytest.raises(RunError, match=skipped):
            take_step(grpo)
        assert grpo.sampler.refit(version=1) == [skipped]
    assert grpo.sampler.refit(version=1) == []


def test_an_engines_failure_is_one_message_with_its_cause(grpo, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # as importing TRL does

    def failing(_):
        def step(*_, **__):
            raise RuntimeError("the step failed") from ValueError("no such page\nand a second line")

        return step

    def owner_of(engine):
        return engine.llm.llm_engine if hasattr(engine, "llm") else engine

    method = "step" if grpo.sampler.backend == "vllm" else "_new_batch"
    with (
        replaced_in_engines(grpo, owner_of, method, failing),
        pytest.raises(RunError, match=r"^generation worker \d failed: ValueError: no such page\.[^\n]*$"),
    ):
        take_step(grpo)


def test_a_stale_cache_is_blamed_on_the_weights(grpo, capsys):
    if grpo.sampler.backend != "vllm":
        pytest.skip("only vLLM keeps a cache between calls")
    with replaced_in_engines(grpo, lambda engine: engine.llm, "reset_prefix_cache", lambda _: lambda **_: True):
        errors = [take_step(grpo)["train/token_mult_prob_error"] for _ in range(2)]
    assert errors[0] < 1.0002 < 1.01 < errors[1]
    assert "policy.generation.vllm_cfg.enable_prefix_caching=false" in capsys.readouterr().out
