"""Asynchronous GRPO and minibatch updates, on the built-in sampler."""

import json
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.algorithms.grpo.advantages import ADVANTAGES
from nemo_rl_lite.algorithms.grpo.algorithm import GRPO
from nemo_rl_lite.cluster.ray import watch as ray_watch
from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS, WEIGHT_VERSIONS
from tests.support import resuming
from tests.support.marks import slow
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import grpo_config, read_metrics, start_grpo

LR = 3e-3
ASYNCHRONOUS = "grpo.async_grpo.enabled=true"
NO_DIAGNOSIS = "grpo.logprob_error_threshold=99"


def ahead(age, in_flight):
    prefix = "grpo.async_grpo"
    return ASYNCHRONOUS, f"{prefix}.max_trajectory_age_steps={age}", f"{prefix}.in_flight_weight_updates={in_flight}"


@pytest.fixture
def updates(monkeypatch):
    """Maps each step to the minibatches that it was trained on."""
    seen = {}
    update = GRPO.update

    def recording(self, step, batches, lr):
        seen[step] = batches
        return update(self, step, batches, lr)

    monkeypatch.setattr(GRPO, "update", recording)
    return seen


def sequences(batches):
    """Yields each episode's prompt, reply and values."""
    for group in (group for groups in batches for group in groups):
        for index, reply in enumerate(group.continuations):
            yield list(group.prompt), reply.tolist(), {name: own[index] for name, own in group.values.items()}


def take_steps(config, models):
    """Returns each step's metrics, and exports the weights of each version as `models`/VERSION."""
    history = {}
    with start_grpo(config) as grpo:
        grpo.job.folder.path.mkdir(exist_ok=True)
        for step in range(1, grpo.job.total_steps + 1):
            grpo.policy.export(models / str(step - 1))
            history[step] = grpo.step(step, grpo.job.examples(step), LR).metrics
    return history


@torch.no_grad()
def assert_versions_are_true(updates, models):
    """Checks that each token has the logprob that the weights of its version give it, after all that came before."""
    stock = {int(folder.name): stock_model(folder) for folder in models.iterdir()}
    for batches in updates.values():
        for prompt, reply, values in sequences(batches):
            for version in set(values[WEIGHT_VERSIONS].tolist()):
                own = values[WEIGHT_VERSIONS] == version
                want = stock_logprobs(stock[version], prompt, reply).numpy()
                np.testing.assert_allclose(values[SAMPLER_LOGPROBS][own], want[own], atol=1e-4)


@pytest.mark.parametrize(("age", "in_flight"), [(1, False), slow(1, True), slow(2, False), (3, True)])
def test_no_token_is_older_than_the_bound(tiny_model, tmp_path, updates, age, in_flight):
    (tmp_path / "slow.py").write_text(
        "import asyncio, random\n"
        "async def now_and_then(prompt, completion, row):\n"
        "    await asyncio.sleep(0.3 * (random.random() < 0.05))\n"
        "    return sum(letter in 'aeiou' for letter in completion)\n"
    )
    settings = *ahead(age, in_flight), "grpo.max_num_steps=6", f"grpo.rewards=['{tmp_path}/slow.py:now_and_then']"
    history = take_steps(grpo_config(tiny_model("llama"), tmp_path / "run", *settings), tmp_path / "models")
    lags = []
    for step, batches in updates.items():
        ages = [step - 1 - values[WEIGHT_VERSIONS] for _, _, values in sequences(batches)]
        assert len(ages) == 12  # a slow episode is not dropped
        assert np.concatenate(ages).min() >= 0
        lags.append(np.concatenate(ages).max())
    assert max(lags) == age
    assert lags == [metrics["train/weight_version_lag"] for metrics in history.values()]
    assert_versions_are_true(updates, tmp_path / "models")


@pytest.mark.parametrize(("in_flight", "exact"), [(False, True), (True, True), (True, False)])
def test_only_an_update_in_flight_gives_a_reply_two_versions(
    tiny_model, tmp_path, updates, monkeypatch, in_flight, exact
):
    extend = TransformersEngine._extend
    monkeypatch.setattr(TransformersEngine, "_extend", lambda *arguments: time.sleep(0.03) or extend(*arguments))
    settings = *ahead(2, in_flight), "grpo.max_num_steps=5", f"policy.generation.exact={exact}"
    config = grpo_config(tiny_model("llama"), tmp_path / "run", *settings, "policy.generation.max_new_tokens=40")
    take_steps(config, tmp_path / "models")
    versions = [values[WEIGHT_VERSIONS] for batches in updates.values() for _, _, values in sequences(batches)]
    assert any(own[0] != own[-1] for own in versions) == in_flight
    assert all((np.diff(own) >= 0).all() for own in versions)
    assert_versions_are_true(updates, tmp_path / "models")


def stock_updates(folder, batches, passes):
    """Takes PPO's clipped updates with stock transformers and torch. Returns the model, and the gradients' norms."""
    model = stock_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), LR, eps=1e-5, weight_decay=0)
    minibatches = [list(sequences([groups])) for groups in batches]
    with torch.no_grad():
        before = [[stock_logprobs(model, prompt, reply) for prompt, reply, _ in own] for own in minibatches]
    norms = []
    for minibatch, olds in list(zip(minibatches, before, strict=True)) * passes:
        losses = []
        for (prompt, reply, values), old in zip(minibatch, olds, strict=True):
            ratio = (stock_logprobs(model, prompt, reply) - old).exp()
            advantage = float(values[ADVANTAGES][0])
            losses.append(-torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2)))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return model, norms


@pytest.mark.parametrize(("size", "passes"), [(4, 1), (6, 2), (3, 1)])
def test_each_minibatch_is_an_update_of_its_own(tiny_model, tmp_path, updates, size, passes):
    settings = [f"policy.train_global_batch_size={size}", f"grpo.updates_per_rollout={passes}"]
    settings += ["loss_fn.reference_policy_kl_penalty=0", "policy.optimizer.kwargs.eps=1e-5"]
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path, *settings)) as grpo:
        result = grpo.step(1, grpo.job.examples(1), LR)
        grpo.policy.export(tmp_path / "model")
    assert [len(list(sequences([groups]))) for groups in updates[1]] == [size] * (12 // size)
    assert len({(*prompt, *reply) for prompt, reply, _ in sequences(updates[1])}) == 12
    assert result.metrics["train/num_valid_samples"] == 12
    assert result.metrics["train/sampler_mismatched_tokens"] == 0
    assert result.metrics["train/clip_fraction"] > 0

    want, norms = stock_updates(tiny_model("llama"), updates[1], passes)
    assert [update.grad_norm for update in result.updates] == pytest.approx(norms, rel=2e-3)
    torch.testing.assert_close(stock_model(tmp_path / "model").state_dict(), want.state_dict(), atol=1e-4, rtol=0)


def test_one_step_ahead_with_minibatches_resumes_to_the_bit(unbroken, tiny_model, tmp_path):
    settings = ASYNCHRONOUS, "policy.train_global_batch_size=3"
    with resuming.stopped_after(4):
        resuming.run("grpo", tiny_model("llama"), tmp_path / "run", *settings)
    finished = resuming.run("grpo", tiny_model("llama"), tmp_path / "run", *settings)
    resuming.assert_same_run(finished, unbroken("grpo", *settings))


# Nine steps that save often, and log every episode.
KILLED = *ahead(2, True), NO_DIAGNOSIS, "checkpointing.save_period=2", "grpo.num_logged_samples=9"


def what_is_saved(folder):
    """Returns the metrics up to the latest checkpoint, and the episodes of the later steps that it holds."""
    step = max(int(path.name[5:]) for path in folder.glob("checkpoints/step_*") if path.name[5:].isdigit())
    rollouts = json.loads((folder / f"checkpoints/step_{step}/state.json").read_text())["algorithm"]["rollouts"]
    metrics = [record for record in read_metrics(folder) if record["step"] <= step]
    return metrics, {int(later): rollout["samples"] for later, rollout in rollouts.items()}


def assert_nothing_is_lost_or_repeated(folder, saved, synchronous):
    metrics = read_metrics(folder)
    samples = read_metrics(folder, "samples.jsonl")
    for kept, rollouts in saved:
        assert metrics[: len(kept)] == kept  # with their timings, so those steps were not taken again
        for step, held in rollouts.items():
            assert [sample for sample in samples if sample["step"] == step] == [{"step": step} | one for one in held]
    assert [record["step"] for record in metrics] == list(range(10))

    def prompts(samples):
        return [(sample["step"], sample["prompt"]) for sample in samples]

    assert prompts(samples) == prompts(read_metrics(synchronous, "samples.jsonl"))
    assert len({sample["reward"] for sample in samples}) == len(samples)  # each has noise of its own
    assert sum(record["train/num_valid_samples"] for record in metrics[1:]) == len(samples) == 72
    assert all(0 <= sample["step"] - 1 - sample["weight_version"] <= 2 for sample in samples)
    state = load_file(folder / "checkpoints/step_9/rank_0.safetensors")
    assert {count.item() for name, count in state.items() if name.startswith("step/")} == {9}


def train_until_killed(model, folder, last):
    with resuming.after_logging(lambda step: step == last and os.kill(os.getpid(), signal.SIGKILL)):
        resuming.run("grpo", model, folder, *KILLED)


@pytest.mark.long
def test_a_killed_driver_loses_no_saved_step_and_repeats_no_episode(unbroken, tiny_model, tmp_path):
    folder = tmp_path / "run"
    starter = multiprocessing.get_context("forkserver")
    process = starter.Process(target=train_until_killed, args=(tiny_model("llama"), folder, 6))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    saved = what_is_saved(folder)
    resuming.run("grpo", tiny_model("llama"), folder, *KILLED)
    assert_nothing_is_lost_or_repeated(folder, [saved], unbroken("grpo", "grpo.num_logged_samples=9"))


def test_a_resume_trains_on_the_rollouts_that_were_saved(unbroken, tiny_model, tmp_path, updates):
    synchronous = unbroken("grpo", "grpo.num_logged_samples=9")  # first, or its updates would replace those below
    folder = tmp_path / "run"
    with resuming.stopped_after(1):  # its rollout was sampled in one batch with the next two
        resuming.run("grpo", tiny_model("llama"), folder, *KILLED)
    saved = what_is_saved(folder)
    assert saved[1]
    resuming.run("grpo", tiny_model("llama"), folder, *KILLED)
    assert_nothing_is_lost_or_repeated(folder, [saved], synchronous)
    for step in saved[1]:
        assert all((values[WEIGHT_VERSIONS] == 0).all() for _, _, values in sequences(updates[step]))


DYING_REWARD = """
import os, pathlib, random, signal

def noisy_vowels(prompt, completion, row):
    order = pathlib.Path(__file__).with_name("die")
    if order.exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(letter in "aeiou" for letter in completion) / 3 + random.random()
"""


@pytest.mark.long
def test_a_killed_reward_worker_costs_nothing_and_a_killed_engine_no_saved_step(
    unbroken, tiny_model, tmp_path, monkeypatch, capsys
):
    watches = []
    make = ray_watch.Watch.__init__
    monkeypatch.setattr(ray_watch.Watch, "__init__", lambda watch, *rest: watches.append(watch) or make(watch, *rest))
    (tmp_path / "dying.py").write_text(DYING_REWARD)
    folder = tmp_path / "run"
    saved = []

    def strike(step):
        if step == 1:
            (tmp_path / "die").touch()
        if step == 5 and not saved:
            assert not (tmp_path / "die").exists()
            saved.append(what_is_saved(folder))
            os.kill(watches[0].processes["generation worker 1"].pid, signal.SIGKILL)

    settings = [*KILLED, "cluster.launcher=ray", "policy.generation.cpu_replicas=2", "grpo.reward_workers=1"]
    with resuming.after_logging(strike):
        resuming.run(
            "grpo", tiny_model("llama"), folder, *settings, f"grpo.rewards=['{tmp_path}/dying.py:noisy_vowels']"
        )
    said = capsys.readouterr().out
    assert "Restart 1 of at most 3, since generation worker 1" in said
    assert len(watches) == 2
    assert_nothing_is_lost_or_repeated(folder, saved, unbroken("grpo", "grpo.num_logged_samples=9"))
