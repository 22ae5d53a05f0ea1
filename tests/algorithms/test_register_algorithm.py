"""Algorithms that a user's program adds."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms import registry
from tests.support.data import load
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import read_metrics, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"
LOCAL = ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]


@pytest.fixture(autouse=True)
def leaving_only_the_built_in():
    yield
    for name in registry.SCHEMAS.keys() - registry.BUILT_IN:
        del registry.SCHEMAS[name]


@pytest.fixture
def config(tiny_model, tmp_path):
    def make(algorithm, *overrides):
        common = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path / algorithm}", *LOCAL]
        return rl.load_config(algorithm, *common, "policy.optimizer.kwargs.lr=1e-3", *overrides)

    return make


@pytest.mark.long
def test_the_example_runs_on_two_ray_workers_and_another_program_reports_on_it(tiny_model, tmp_path):
    overrides = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}", "logger.wandb_enabled=false"]
    overrides += ["cluster.gpus_per_node=0", "cluster.cpu_workers_per_node=2", "precision=float32"]
    command = [sys.executable, EXAMPLES / "custom_algorithm.py", *overrides, "data.shuffle=false", "rwr.beta=0.5"]
    subprocess.run(command, check=True, timeout=600)

    model = stock_model(tiny_model("llama"))
    groups = load(EXAMPLES / "data/rated.jsonl", algorithm="sft").train[:4]
    logprobs = [stock_logprobs(model, group.prompt, group.continuations[0]) for group in groups]
    weighted = [math.exp((r - 1) / 0.5) * own.sum().item() for r, own in zip([1, 0, 1, 0.25], logprobs, strict=True)]
    assert read_metrics(tmp_path)[0]["train/loss"] == pytest.approx(-sum(weighted) / sum(map(len, logprobs)), rel=1e-5)
    assert "rwr.beta" in rl.write_report([tmp_path], tmp_path / "again.html").read_text()


def test_dpo_written_by_a_user_trains_as_ours_does(config):
    class Settings(rl.AlgorithmSettings):
        beta: float = 0.1

    @rl.register_algorithm("mine", data_like="dpo", settings=Settings, reference=True)
    def mine(settings, batch):
        chosen, rejected = batch.pack.sum_by_sequence(batch.scores.logprobs - batch.reference_logprobs).view(-1, 2).T
        return -(settings.beta * (chosen - rejected)).sigmoid().log().sum() / batch.totals.groups

    theirs = rl.run(config("mine", "precision=float32", "mine.max_num_steps=3"))
    ours = rl.run(config("dpo", "precision=float32", "dpo.max_num_steps=3"))
    assert theirs.history[1]["train/ref_logprob_max_abs_diff"] == 0
    for name in ("train/loss", "train/grad_norm", "validation/loss"):
        assert theirs.metrics[name] == pytest.approx(ours.metrics[name], rel=1e-4)
    with pytest.raises(rl.InputError, match=r"the nearest is mine\.beta"):
        config("mine", "mine.bta=1")


@pytest.mark.parametrize("reward", [None, "high", "1,5", math.inf, 1e40, [1]])
def test_a_column_must_hold_numbers(config, tmp_path, reward):
    rl.register_algorithm("mine", data_like="sft", columns=["reward"])(lambda settings, batch: None)
    rows = [{"prompt": "q", "completion": "a", "Reward": value} for value in (" 0.5", reward)]
    with pytest.raises(rl.InputError, match=r"line 2: field 'reward'"):
        rl.run(config("mine", f"data.train.data_path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"))
    with pytest.raises(rl.InputError, match=r"data\.train\.data_path"):
        rl.run(config("mine"))


class NoDefault(rl.AlgorithmSettings):
    beta: float


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("dpo", {}, "dpo"),
        ("policy", {}, "policy"),
        ("reference", {}, "reference"),
        ("My-DPO", {}, "name"),
        ("mine", {"data_like": "grpo"}, "data_like"),
        ("mine", {"columns": "reward"}, "columns"),
        ("mine", {"columns": ["reference_logprobs"]}, "reference_logprobs"),
        ("mine", {"settings": dict}, "AlgorithmSettings"),
        ("mine", {"settings": NoDefault}, "NoDefault.beta"),
        ("mine", {}, "settings, batch"),
    ],
)
def test_a_bad_registration_is_refused(name, options, named):
    with pytest.raises(rl.InputError, match=named):
        rl.register_algorithm(name, **{"data_like": "sft"} | options)(lambda batch: None)
    assert registry.SCHEMAS.keys() == registry.BUILT_IN
