import math
import random
from pathlib import Path

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.tracking.learning import LearningCheck, all_findings
from tests.support.resuming import ROWS, overrides, run
from tests.tracking.test_report import Page
from tests.tracking.test_wandb import records_of

FUNCTIONS = Path(__file__).parents[1] / "support/user_functions.py"
HEALTHY = {"reward": 0.3, "zero_variance_groups": 0.5, "truncation_rate": 0.3, "approx_entropy": 1, "grad_norm": 1}


def warnings_by_step(algorithm, steps, *settings):
    check = LearningCheck(rl.load_config(algorithm, *settings), len(steps))
    found = {step: check.observe(step, metrics) for step, metrics in enumerate(steps, 1)}
    return {step: [finding.title for finding in own] for step, own in found.items() if own}


def rollouts(*changes):
    return [{f"train/{name}": value for name, value in (HEALTHY | own).items()} for own in changes]


@pytest.mark.parametrize(
    ("symptom", "title"),
    [
        ({"zero_variance_groups": 1}, "There is no learning signal"),
        ({"grad_norm": 0}, "There is no learning signal"),
        ({"truncation_rate": 0.9}, "Most replies are cut off"),
        ({"approx_entropy": 0.05}, "The entropy has collapsed"),
    ],
)
def test_a_symptom_is_reported_once_at_its_fifth_step_in_a_row(symptom, title):
    assert warnings_by_step("grpo", rollouts({}, *[symptom] * 4, {}, *[symptom] * 8)) == {11: [title]}


def test_a_policy_that_has_solved_its_task_may_be_sure_of_itself():
    assert warnings_by_step("grpo", rollouts({}, *[{"approx_entropy": 0.01, "reward": 0.97}] * 9)) == {}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("validation/loss", [0.69, 9.2, 9.3], {2: ["The validation loss has diverged"]}),
        ("validation/loss", [0.69, math.nan], {2: ["The validation loss has diverged"]}),
        ("validation/loss", [0.69, 0.01, 0.05, 0.1], {}),
        ("validation/accuracy", [0.1, 0.0, 0.8, 0.6, 0.2], {5: ["The validation accuracy has collapsed"]}),
        ("train/loss", [0.69, 5, 6, 7, 8, 9], {6: ["The training loss has diverged"]}),
        ("train/loss", [1.0, *(random.Random(seed).uniform(0.3, 3.2) for seed in range(200))], {}),
    ],
)
def test_divergence_is_told_from_noise(name, values, expected):
    assert warnings_by_step("dpo", [{name: value} for value in values]) == expected


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["policy.scheduler.warmup_steps=11"], "policy.scheduler.warmup_steps"),
        (["policy.dtensor_cfg.lora_cfg.enabled=true"], "policy.optimizer.kwargs.lr"),
        (["policy.scheduler.warmup_steps=10", "size=8b-lora"], None),
    ],
)
def test_settings_that_cannot_learn_name_their_key(settings, key):
    found = all_findings(rl.load_config("sft", *settings), {}, total_steps=10)
    assert [key in finding.text for finding in found] == [True] * bool(key)


def test_a_dead_run_is_warned_of_by_step_5_in_the_terminal_wandb_and_the_report(tiny_model, tmp_path, capsys):
    settings = f"grpo.rewards=['{FUNCTIONS}:constant']", "grpo.max_num_steps=6", "logger.wandb_enabled=true"
    folder = run("grpo", tiny_model("llama"), tmp_path / "run", *settings, "policy.generation.max_new_tokens=2")
    before, _, after = capsys.readouterr().out.partition("step 6/6")
    assert "Warning: there is no learning signal. From step 1 to 5" in before
    assert "Raise policy.generation.max_new_tokens" in before
    verdict = "Take care: there is no learning signal; most replies are cut off."
    assert f"verdict: {verdict}" in after
    assert verdict in Page(folder / "report.html").text
    alerts = [record.alert.title for record in records_of(folder) if record.HasField("alert")]
    assert alerts == ["There is no learning signal", "Most replies are cut off"]


def test_a_diverged_run_is_warned_of_at_its_first_validation_after_the_start(tiny_model, tmp_path, capsys):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS]
    settings = [text for text in overrides("dpo", tiny_model("llama"), tmp_path / "run") if "data_path" not in text]
    config = rl.load_config("dpo", *settings, "policy.optimizer.kwargs.lr=0.05", "policy.scheduler.warmup_steps=10")
    rl.run(config, train=ROWS, validation=flipped)
    printed = capsys.readouterr().out
    assert "Warning: the validation loss has diverged. At step 4" in printed
    assert "best: step 0 (validation/loss 0.6931), before any training" in printed
    opening = printed.partition("Workers:")[0]
    assert "Training: dpo, 9 steps (3 epochs) of 3 examples; adamw at a rate of 0.05, constant after 10" in opening
    assert "Warning: the warm-up is longer than the run" in opening
