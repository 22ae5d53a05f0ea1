"""Whole GRPO runs with agents and tools, and their validation, in process on a tiny model."""

import itertools
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
import torch

import nemo_rl_lite as rl
from nemo_rl_lite.cluster.dispatch import Dispatcher
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.rollout.summary import pass_at_k
from nemo_rl_lite.utils.event_loop import run_until
from tests.rollout.scripted import ScriptedSampler
from tests.rollout.test_tools import call, named
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import grpo_config, read_metrics, start_grpo, trained, write_jsonl
from tests.support.sampling import take_step
from tests.support.templates import FOLDER
from tests.support.tiny import tiny_tokenizer

AGENTS = Path(__file__).with_name("agents.py")


@pytest.fixture
def config(tiny_model, tmp_path):
    rows = [{"prompt": f"What is {n} + 7?", "answer": n + 7, "folder": str(tmp_path)} for n in range(6)]
    data = [f"data.train.data_path={write_jsonl(tmp_path / 'train.jsonl', rows[:3])}", "grpo.val_at_start=false"]
    data += [f"data.validation.data_path={write_jsonl(tmp_path / 'held.jsonl', rows[3:])}", "grpo.max_num_epochs=9"]

    def make(*overrides, name="run", family="llama"):
        return grpo_config(tiny_model(family), tmp_path / name, *data, *overrides)

    return make


def watch_sampler(monkeypatch):
    """Returns a list that collects each request with its completion's future."""
    seen = []
    submit = Dispatcher.submit

    def watched(self, requests, homes):
        futures = submit(self, requests, homes)
        seen.extend(zip(requests, futures, strict=True))
        return futures

    monkeypatch.setattr(Dispatcher, "submit", watched)
    return seen


def watch_packs(monkeypatch):
    """Returns a list that collects each pack with the trainer's logprobs."""
    seen = []
    forward = LogprobModel.forward

    def watched(self, pack, *rest):
        scores = forward(self, pack, *rest)
        seen.append((pack, scores.logprobs.detach()))
        return scores

    monkeypatch.setattr(LogprobModel, "forward", watched)
    return seen


def scored_tokens(pack, logprobs):
    """Yields each scored token after all that it attends to, as the pack's segments say, with its logprob."""
    contexts = []
    ends = []
    tokens = iter(pack.input_ids.tolist())
    for segment in pack.segments:
        context = () if segment.parent is None else ends[segment.parent]
        for token in itertools.islice(tokens, segment.length):
            context += (token,)
            contexts.append(context)
        ends.append(context)
    for predictor, target, logprob in zip(pack.predictors, pack.targets.tolist(), logprobs.tolist(), strict=True):
        yield (*contexts[predictor], target), logprob


def assert_trains_on_what_was_sampled(folder, sampled, packs):
    model = stock_model(folder)
    expected = []
    with torch.no_grad():
        for request, completion in sampled:
            prompt = request.prompt.tolist()
            reply = completion.tokens.tolist()
            logprobs = stock_logprobs(model, prompt, reply).tolist()
            expected += [((*prompt, *reply[: n + 1]), logprob) for n, logprob in enumerate(logprobs)]
    expected.sort()
    scored = sorted(token for pack, logprobs in packs for token in scored_tokens(pack, logprobs))
    assert [ids for ids, _ in scored] == [ids for ids, _ in expected]
    assert [logprob for _, logprob in scored] == pytest.approx([logprob for _, logprob in expected], abs=1e-4)


@pytest.mark.parametrize(("agent", "turns", "branches"), [("chats", 2, 1), ("branches", 5, 4)])
def test_each_token_that_an_agent_sampled_is_scored_once_as_the_stock_model_would(
    config, tiny_model, monkeypatch, agent, turns, branches
):
    settings = [f"grpo.agent='{AGENTS}:{agent}'", "loss_fn.reference_policy_kl_penalty=0"]
    with start_grpo(config(*settings, "grpo.num_generations_per_prompt=2")) as grpo:
        futures = watch_sampler(monkeypatch)
        packs = watch_packs(monkeypatch)
        metrics = take_step(grpo)
    sampled = [(request, future.result()) for request, future in futures]
    assert_trains_on_what_was_sampled(tiny_model("llama"), sampled, packs)
    assert (metrics["train/sampler_must_be_exact"], metrics["train/sampler_mismatched_tokens"]) == (1, 0)
    assert metrics["train/grad_norm"] > 0
    assert len(sampled) == 6 * turns
    assert sum(len(pack.scored_lengths) for pack, _ in packs) == 6 * branches

    # As a tree, with each distinct prefix stored once, but for runs that are too short to share.
    sequences = [(*request.prompt.tolist(), *completion.tokens.tolist()) for request, completion in sampled]
    prefixes = {ids[:end] for ids in sequences for end in range(1, len(ids))}
    stored = sum(len(pack.input_ids) for pack, _ in packs)
    assert len(prefixes) <= stored < 1.25 * len(prefixes)


def test_a_run_with_an_agent_stays_exact_and_repeats(config):
    settings = [f"grpo.agent='{AGENTS}:branches'", "grpo.num_prompts_per_step=1", "grpo.num_generations_per_prompt=3"]
    first, second = (trained(config(*settings, name=name)) for name in "ab")
    assert all(record["train/grad_norm"] > 0 for record in read_metrics(first))
    assert [record["train/sampler_mismatched_tokens"] for record in read_metrics(first)] == [0, 0]
    assert (first / "model/model.safetensors").read_bytes() == (second / "model/model.safetensors").read_bytes()


def test_an_agent_trains_asynchronously_in_minibatches(config):
    settings = [f"grpo.agent='{AGENTS}:branches'", "grpo.num_prompts_per_step=1", "policy.train_global_batch_size=2"]
    settings += ["grpo.async_grpo={enabled:true,max_trajectory_age_steps:2,in_flight_weight_updates:true}"]
    records = read_metrics(trained(config(*settings, "grpo.max_num_steps=3")))
    assert [(one["train/num_valid_samples"], one["train/avg_turns_per_sample"]) for one in records] == [(4, 5)] * 3
    assert all(one["train/weight_version_lag"] <= 2 and one["train/grad_norm"] > 0 for one in records)


def test_a_step_with_tools_trains_on_the_replies_alone(config, tiny_model, monkeypatch):
    settings = [f"grpo.tools=['{named('add')[0]}']", f"policy.tokenizer.chat_template='{FOLDER / 'qwen2_5.jinja'}'"]
    settings += ["policy.generation.exact=false", "loss_fn.reference_policy_kl_penalty=0", "grpo.rewards=[exact_match]"]
    replies = [call("add", a=1, b=7), call("add", a=1)] * 3 + ["7", "8", "9"] * 2
    sampler = ScriptedSampler(tiny_tokenizer(), replies)
    with start_grpo(config(*settings, "grpo.num_generations_per_prompt=2")) as grpo:
        monkeypatch.setattr(grpo.sampler, "submit_evenly", lambda requests: sampler.submit(requests, None))
        packs = watch_packs(monkeypatch)
        grpo.job.folder.path.mkdir()
        metrics = grpo.step(1, list(grpo.job.dataset.train), 1e-3).metrics
    assert_trains_on_what_was_sampled(
        tiny_model("llama"), zip(sampler.requests, sampler.completions, strict=True), packs
    )
    assert (metrics["train/tool_calls_per_sample"], metrics["train/tool_error_rate"]) == (1, 0.5)
    assert '"description": "Adds two numbers."' in sampler.tokenizer.decode(sampler.requests[0].prompt)
    assert "<tool_response>\n8\n</tool_response>" in sampler.tokenizer.decode(sampler.requests[6].prompt)


@pytest.mark.slow
def test_tools_and_a_class_run_in_reward_workers(config, tmp_path, monkeypatch):
    tool, environment = named("process_id", "Counts")
    settings = [f"grpo.tools=['{tool}']", f"grpo.environment='{environment}'", "grpo.rewards=[]"]
    settings += ["cluster.launcher=ray", "grpo.reward_workers=2", "grpo.max_rollout_turns=3"]
    settings += [
        f"policy.tokenizer.chat_template='{FOLDER / 'qwen2_5.jinja'}'",
        "policy.generation.backend=transformers",
    ]
    sampler = ScriptedSampler(tiny_tokenizer(), [call("process_id")] * 4 + ["7"])
    with start_grpo(config(*settings, "policy.generation.exact=false")) as grpo:
        monkeypatch.setattr(grpo.sampler, "submit_evenly", lambda requests: sampler.submit(requests, None))
        (episodes,) = run_until(grpo.rollouts.run(grpo.plan(1, grpo.job.dataset.train[:1])))
    assert [episode.reward.total for episode in episodes] == [1 + 2] * 4
    closers = (tmp_path / "closed").read_text().split()
    assert len(closers) == 4
    assert all(episode.messages[2]["content"].isdigit() for episode in episodes)
    assert str(os.getpid()) not in {*closers, *(episode.messages[2]["content"] for episode in episodes)}


def by_enumeration(outcomes, k):
    return fmean(map(any, itertools.combinations(outcomes, k)))


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for samples in range(1, 9):
        for right, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            outcomes = [index < right for index in range(samples)]
            assert pass_at_k(samples, right, k) == pytest.approx(by_enumeration(outcomes, k), abs=1e-12)


def assert_metrics_are_those_of_samples(metrics, samples):
    outcomes = defaultdict(list)
    for sample in samples:
        outcomes[sample["row"]].append(sum(letter in "aeiou" for letter in sample["completion"]) >= 3)
    assert list(map(len, outcomes.values())) == [6] * 3
    expected = {
        f"validation/pass@{k}": fmean(by_enumeration(own, k) for own in outcomes.values()) for k in (1, 2, 4, 6)
    }
    assert {name: value for name, value in metrics.items() if "pass@" in name} == pytest.approx(expected)
    assert 0 < metrics["validation/accuracy"] == pytest.approx(expected["validation/pass@1"])
    assert metrics["validation/accuracy"] < metrics["validation/pass@6"]
    assert metrics["validation/reward"] == pytest.approx(fmean(sample["reward"] for sample in samples))


def test_validation_saves_its_completions_and_they_give_its_pass_at_k_in_eval_too(config, tmp_path):
    settings = ["grpo.num_val_generations_per_prompt=6", "policy.generation.max_new_tokens=20", "grpo.max_num_steps=1"]
    folder = trained(config(*settings, "grpo.val_at_start=true"))
    samples = read_metrics(folder, "validation_samples.jsonl")
    for step, record in enumerate(read_metrics(folder)):
        assert_metrics_are_those_of_samples(record, [sample for sample in samples if sample["step"] == step])

    metrics = rl.evaluate(config(*settings, name="eval"))
    assert_metrics_are_those_of_samples(metrics, read_metrics(tmp_path / "eval", "validation_samples.jsonl"))
    rl.evaluate(config(*settings))  # in the run's own folder
    (inner,) = folder.glob("eval-*")
    assert read_metrics(inner, "validation_samples.jsonl") == samples[:18]
    assert read_metrics(folder, "validation_samples.jsonl") == samples
