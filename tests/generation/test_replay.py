"""Router replay with the built-in sampler: routes from the engine to the pack. test_vllm.py has it on vLLM."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from nemo_rl_lite.batch import NO_EXPERT
from nemo_rl_lite.checkpoint.store import ALGORITHM_TENSORS
from nemo_rl_lite.cluster.pack_list import PackList
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.generation.builtin.routes import RouteRecorder
from nemo_rl_lite.generation.engine import EngineConfig
from nemo_rl_lite.generation.vllm.routes import route_arguments
from nemo_rl_lite.packing import plan_packs
from nemo_rl_lite.utils.errors import InputError
from tests.generation.routes import (
    REPLAY,
    assert_stock_routes,
    errors_with_and_without_replay,
    overlapping_requests,
    sampled_groups,
    save_mixture,
    stock_routes,
)
from tests.support.exactness import LORA, TURNS
from tests.support.marks import slow
from tests.support.oracle import stock_model
from tests.support.resuming import assert_same_run, run, stopped_after
from tests.support.runs import grpo_config, read_metrics, start_grpo
from tests.support.sampling import in_engines, sample_episodes, take_step

AGENT = f"grpo.agent='{Path(__file__).parents[1]}/rollout/agents.py:branches'", "grpo.max_rollout_turns=5"
ROUNDING_SAMPLER = "policy.generation.vllm_cfg.precision=bfloat16"


@pytest.fixture(scope="module")
def mixture(tiny_model, tmp_path_factory):
    return save_mixture(tiny_model, tmp_path_factory.mktemp("mixture"))


@pytest.mark.parametrize("kind", ["16 experts", slow("300 experts"), "qwen3.5 moe"])
def test_the_routes_are_the_stock_models(tiny_model, mixture, tmp_path, kind):
    folder = mixture if kind == "16 experts" else tiny_model("qwen3.5 moe")
    if kind == "300 experts":
        folder = save_mixture(tiny_model, tmp_path / "model", experts=300)
    requests = overlapping_requests()
    with start_grpo(grpo_config(folder, tmp_path / "run", REPLAY)) as grpo:
        completions = grpo.sampler.generate(requests)
    assert_stock_routes(stock_model(folder), requests, completions)
    assert completions[0].routes.itemsize == (2 if kind == "300 experts" else 1)


def test_a_refit_in_flight_keeps_the_routes_that_each_token_was_sampled_with(mixture, tmp_path, monkeypatch):
    request = overlapping_requests()[0]

    def refit_midway(engine):
        monkeypatch.setattr("time.monotonic", iter([0, 0, 0, 0, 1]).__next__)  # three forward passes
        engine.advance({0: request})
        monkeypatch.undo()
        for name, weight in engine.weights.parameters.items():
            weight.mul_(-1 if name.endswith("gate.weight") else 1)
        engine.finish_refit(1, {})
        finished = {}
        while not finished:
            finished = engine.advance({}).finished
        return finished[0]

    with start_grpo(grpo_config(mixture, tmp_path, REPLAY)) as grpo:
        (done,) = in_engines(grpo, refit_midway)
    assert done.version_spans == [(0, 0), (3, 1)]
    before = stock_routes(stock_model(mixture), [*request.prompt, *done.tokens[:-1]])
    is_as_before = (np.sort(done.routes) == before).all(axis=(1, 2))
    assert is_as_before.tolist() == [index < len(request.prompt) + 2 for index in range(len(before))]


def paths(pack):
    """Yields the indices of each sequence of the pack, from its first token to a leaf."""
    ends = np.cumsum([segment.length for segment in pack.segments])
    whole = []
    for segment, end in zip(pack.segments, ends, strict=True):
        before = [] if segment.parent is None else whole[segment.parent]
        whole.append([*before, *range(end - segment.length, end)])
    parents = {segment.parent for segment in pack.segments}
    yield from (path for index, path in enumerate(whole) if index not in parents)


@pytest.mark.parametrize("settings", [TURNS, AGENT], ids=["turns", "an agent's branches"])
def test_each_token_of_a_pack_has_the_route_of_its_context(mixture, tmp_path, settings):
    with start_grpo(grpo_config(mixture, tmp_path, REPLAY, "grpo.num_generations_per_prompt=2", *settings)) as grpo:
        groups = sampled_groups(grpo)
    stock = stock_model(mixture)
    for share_prompts, max_tokens in ((True, 4096), (True, 60), (False, 4096)):
        packs = [pack for own in plan_packs(groups, 4, max_tokens, share_prompts=share_prompts) for pack in own]
        for pack in pickle.loads(pickle.dumps(PackList(packs))):
            assert pack.routes.dtype == torch.int16
            assert pack.routes.shape == (len(pack.input_ids), 3, 4)
            for path in () if pack.is_filler else paths(pack):
                if not share_prompts:  # the last token is there too, and predicts nothing
                    assert (pack.routes[path.pop()] == NO_EXPERT).all()
                assert np.array_equal(np.sort(pack.routes[path]), stock_routes(stock, pack.input_ids[path].tolist()))


def test_the_driver_holds_a_prompts_routes_once_and_none_without_replay(mixture, tmp_path):
    with start_grpo(grpo_config(mixture, tmp_path, REPLAY)) as grpo:
        branches = [episode.branches[0] for episode in sample_episodes(grpo, 4)]
    arrays = {id(one): one for branch in branches for one in (branch.routes.prompt, *branch.routes.continuations)}
    assert all(array.base is None for array in arrays.values())
    tokens = len(branches[0].prompt) + sum(len(branch.tokens) - 1 for branch in branches)
    assert sum(array.nbytes for array in arrays.values()) == tokens * 3 * 4
    with start_grpo(grpo_config(mixture, tmp_path / "off")) as grpo:
        assert {group.routes for group in sampled_groups(grpo)} == {None}
        assert "train/router_mismatch_fraction" not in take_step(grpo)


def test_replay_brings_the_trainer_closer_to_a_sampler_that_rounds(mixture, tmp_path):
    settings = REPLAY, ROUNDING_SAMPLER, "policy.generation.max_new_tokens=40"
    with start_grpo(grpo_config(mixture, tmp_path, *settings, "grpo.logprob_error_threshold=9")) as grpo:
        replayed, free = errors_with_and_without_replay(grpo)
        metrics = take_step(grpo)
    assert replayed < 0.7 * free
    assert 0 < metrics["train/router_mismatch_fraction"] < 0.2
    assert metrics["train/kl_penalty"] == 0  # the reference took the same routes


def test_a_saved_rollout_keeps_its_routes(mixture, tmp_path):
    settings = REPLAY, *TURNS, "grpo.async_grpo.enabled=true", "grpo.max_num_steps=2", "precision=float32"
    with stopped_after(1):
        run("grpo", mixture, tmp_path / "resumed", *settings)
    (saved,) = (tmp_path / "resumed/checkpoints").glob(f"step_1/{ALGORITHM_TENSORS}")
    assert load_file(saved)["2/routes"].dtype == np.uint8
    resumed = run("grpo", mixture, tmp_path / "resumed", *settings)
    assert_same_run(resumed, run("grpo", mixture, tmp_path / "unbroken", *settings))
    assert read_metrics(resumed)[-1]["train/router_mismatch_fraction"] > 0  # it was sampled a step earlier


def test_adapters_of_experts_stay_unmerged(mixture, tmp_path, capsys):
    settings = REPLAY, LORA, "policy.dtensor_cfg.lora_cfg.target_experts=true"
    with start_grpo(grpo_config(mixture, tmp_path, *settings)) as grpo:
        steps = [take_step(grpo) for _ in range(2)]
        (weights,) = in_engines(grpo, lambda engine: engine.weights.parameters)
    assert steps[-1]["train/token_mult_prob_error"] < 1.0002
    assert weights["model.layers.0.mlp.experts.lora_B_down_proj"].any()
    assert "with the adapters unmerged" in " ".join(capsys.readouterr().out.split())


def test_a_model_without_experts_is_refused_before_any_worker_starts(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"router_replay.enabled cannot hold: .* llama has none"):
        start_grpo(grpo_config(tiny_model("llama"), tmp_path, REPLAY))


@pytest.mark.parametrize(
    ("spoil", "reason"), [(np.zeros_like, "do not report"), (lambda routes: routes[:, :, 1:], "2 layers of experts")]
)
def test_an_engine_that_gives_bad_routes_is_refused(mixture, tmp_path, monkeypatch, spoil, reason):
    last_routes = RouteRecorder.last_routes
    monkeypatch.setattr(RouteRecorder, "last_routes", lambda *arguments: spoil(last_routes(*arguments)))
    with pytest.raises(InputError, match=reason), start_grpo(grpo_config(mixture, tmp_path, REPLAY)):
        pass


@pytest.mark.parametrize(
    ("on_gpu", "section", "key", "value"),
    [
        (True, "vllm_cfg", "enable_prefix_caching", False),
        (True, "vllm_kwargs", "async_scheduling", True),
        (False, "vllm_cfg", "enforce_eager", False),
        (False, "vllm_kwargs", "prefix_match_unit", 8),
    ],
)
def test_settings_under_which_vllm_gives_no_routes_are_refused(on_gpu, section, key, value):
    generation = GenerationConfig(**{section: {key: value}})
    with pytest.raises(InputError, match=f"cannot hold: .*{section}.{key}"):
        route_arguments(EngineConfig("model", "model", on_gpu, torch.float32, 32, [], generation))
