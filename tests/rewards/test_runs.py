"""What a reward's failure does to a whole run."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from nemo_rl_lite.utils.errors import InputError, RewardError
from nemo_rl_lite.utils.user_code import REGISTERED
from tests.rewards.support import CASES
from tests.support import resuming
from tests.support.runs import grpo_config, read_metrics, trained, write_jsonl
from tests.support.user_functions import vowels


@pytest.fixture
def run_with(tiny_model, tmp_path, monkeypatch):
    """Trains for four steps, with `reward` in the place of one registered function."""

    def run(reward, name, *overrides):
        monkeypatch.setitem(REGISTERED["reward"], "mine", reward)
        settings = ["grpo.rewards=[mine]", "grpo.max_num_steps=4", *overrides]
        return resuming.run("grpo", tiny_model("llama"), tmp_path / name, *settings)

    return run


def by_vowels(completions, **columns):
    return [vowels(None, completion, None) for completion in completions]


@pytest.mark.parametrize("failing_step", [3, 5], ids=["rollout", "validation"])
def test_a_run_that_a_reward_ends_saves_first_and_resumes_to_the_bit(run_with, tmp_path, failing_step):
    def flaky(completions, trainer_state, **columns):
        if trainer_state.global_step == failing_step - 1:  # the validation after step 4 is told 4
            raise ConnectionError("the grader is down")
        return by_vowels(completions)

    settings = ["grpo.max_num_steps=5", "checkpointing.save_period=100"]
    message = rf"(?s)mine failed on .*jsonl, line \d: ConnectionError.*resumes after step {failing_step - 1}$"
    with pytest.raises(RewardError, match=message):
        run_with(flaky, "run", *settings)
    assert resuming.saved_steps(tmp_path / "run") == [f"step_{failing_step - 1}"]
    resuming.assert_same_weights(run_with(by_vowels, "run", *settings), run_with(by_vowels, "unbroken", *settings))


def test_a_masked_sample_has_no_gradient_and_is_out_of_the_baseline(tiny_model, tmp_path, monkeypatch):
    """Each sample has a seed of its own, so a group of 3 is the start of a group of 4."""

    def run(name, count, reward, *overrides):
        monkeypatch.setitem(REGISTERED["reward"], "mine", reward)
        settings = ["grpo.rewards=[mine]", f"grpo.num_generations_per_prompt={count}", "grpo.max_num_steps=1"]
        settings += ["grpo.val_at_start=false", "data.validation_fraction=0.02", "grpo.num_logged_samples=99"]
        return trained(grpo_config(tiny_model("llama"), tmp_path / name, *settings, *overrides))

    def negative(prompt, completion, row):
        return -1 - sum(completion.encode()) % 7

    def completions(folder):
        return [sample["completion"] for sample in read_metrics(folder, "samples.jsonl")]

    three = run("three", 3, negative)
    fourths = set(completions(run("four", 4, negative))) - set(completions(three))
    assert len(fourths) == 3

    def hangs(prompt, completion, row):
        while completion in fourths:
            pass
        return negative(prompt, completion, row)

    def raises(prompt, completion, row):
        return negative(prompt, completion, row) / (completion not in fourths)

    (want,) = read_metrics(three)
    assert want["train/grad_norm"] > 0
    for reward, setting, timeouts in (hangs, "reward_timeout_seconds=0.5", 3), (raises, "on_reward_error=skip", 0):
        folder = run(reward.__name__, 4, reward, f"grpo.{setting}")
        (got,) = read_metrics(folder)
        assert (got["train/masked_samples"], got["train/reward_timeouts"]) == (3, timeouts)
        for name in ("reward", "loss", "grad_norm", "num_valid_samples"):
            assert got[f"train/{name}"] == want[f"train/{name}"]
        resuming.assert_same_weights(folder, three)
        assert {one["completion"] for one in read_metrics(folder, "samples.jsonl") if one["reward"] is None} == fourths


def test_a_run_outlasts_steps_in_which_every_sample_is_masked(run_with):
    folder = run_with(lambda prompt, completion, row: 1 / 0, "run", "grpo.on_reward_error=skip")
    first = read_metrics(folder)[1]
    assert (first["train/masked_samples"], first["train/reward"]) == (9, None)
    assert "train/loss" not in first
    assert (folder / "model").is_dir()


@pytest.mark.parametrize("truth", ["", {"tests": ["assert f(1) == 2"]}], ids=["text", "test cases"])
def test_verls_parquet_rows_need_no_columns(tiny_model, tmp_path, monkeypatch, truth):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"What is {n} + 7?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": truth or str(n + 7)},
            "extra_info": {"split": "train", "index": n},
        }
        for n in range(3)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    seen = {}

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        seen[extra_info["index"]] = (data_source, ground_truth)
        return {"score": len(solution_str), "index": extra_info["index"]}

    monkeypatch.setitem(REGISTERED["reward"], "mine", compute_score)
    settings = [f"data.{split}.data_path='{tmp_path}/rows.parquet'" for split in ("train", "validation")]
    settings += ["grpo.rewards=[mine]" if truth else "grpo.rewards=[math,mine]", "grpo.max_num_steps=1"]
    last = read_metrics(trained(grpo_config(tiny_model("llama"), tmp_path / "run", *settings)))[-1]
    assert seen == {n: ("sums", truth or str(n + 7)) for n in range(3)}
    assert last["train/reward/mine/index"] == last["validation/reward/mine/index"] == 1


def test_reward_workers_need_ray(run_with):
    with pytest.raises(InputError, match=r"reward_workers are Ray actors, and need cluster.launcher=ray"):
        run_with(vowels, "run", "grpo.reward_workers=1")


KILLED_AFTER_STEP_3 = """
import os, signal, sys
from nemo_rl_lite.cli import main
from tests.support.resuming import after_logging

with after_logging(lambda step: step == 3 and os.kill(os.getpid(), signal.SIGKILL)):
    main(sys.argv[1:])
"""
WITH_WORKERS = ["cluster.launcher=ray", "cluster.cpu_workers_per_node=1", "grpo.reward_workers=1"]


@pytest.mark.parametrize(
    "more",
    [
        pytest.param([], id="driver", marks=pytest.mark.long),
        pytest.param(WITH_WORKERS, id="worker", marks=pytest.mark.slow),
    ],
)
def test_the_orphan_of_a_rewards_pool_does_not_hold_the_runs_lock(tiny_model, tmp_path, more):
    log = tmp_path / "pids"
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "log": str(log)} for n in range(12)])
    settings = [f"data.{split}.data_path='{rows}'" for split in ("train", "validation")]
    settings += [f"grpo.rewards=['{CASES}:keeps_a_pool']", "grpo.max_num_steps=4", "checkpointing.save_period=1"]
    arguments = ["grpo", *resuming.overrides("grpo", tiny_model("llama"), tmp_path / "run", *settings, *more)]

    def python(*program):
        with open(tmp_path / "output", "w") as output:  # not a pipe, which the orphan would keep open
            command = [sys.executable, *program, *arguments]
            return subprocess.run(command, cwd=CASES.parents[2], stdout=output, stderr=output, timeout=600).returncode

    assert python("-c", KILLED_AFTER_STEP_3) == -signal.SIGKILL, (tmp_path / "output").read_text()
    orphan = int(log.read_text().split()[0])
    try:
        assert more or psutil.Process(orphan).status() != psutil.STATUS_ZOMBIE
        assert python("-m", "nemo_rl_lite.cli") == 0, (tmp_path / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.kill(orphan, signal.SIGKILL)
    assert "Resuming" in (tmp_path / "output").read_text()
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [0, 1, 2, 3, 4]
