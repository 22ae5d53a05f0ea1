"""The Python API, `eval`, and users' own functions."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from nemo_rl_lite.utils.user_code import REGISTERED
from tests.support.data import load
from tests.support.oracle import stock_dpo_loss, stock_model
from tests.support.resuming import ROWS, assert_same_weights, overrides, run
from tests.support.runs import read_metrics, write_jsonl

EXAMPLES = Path(__file__).parents[1] / "examples"
LOCAL = ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in REGISTERED:
        monkeypatch.setitem(REGISTERED, kind, {})


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (EXAMPLES.parent / "docs/api.md").read_text()
    assert [name for name in rl.__all__ if getattr(rl, name).__name__ != name or f"`{name}" not in manual] == []
    assert not hasattr(rl, "train")


@pytest.mark.parametrize(
    ("name", "settings", "printed"),
    [
        ("python_api", [], "{'validation/loss': "),
        ("custom_loss", [], "shortfall: "),
        ("custom_reward", ["grpo.val_at_start=false"], "brevity: -0."),
        ("run_tool_use", ["grpo.max_num_steps=1", "grpo.num_prompts_per_step=2"], "Finished 1 steps"),
    ],
)
def test_the_examples_run(tiny_model, monkeypatch, capsys, name, settings, printed):
    monkeypatch.setattr(sys, "argv", [name, f"policy.model_name={tiny_model('llama')}", *LOCAL, *settings])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_a_config_loads_inside_another_hydra_application(tmp_path):
    (tmp_path / "theirs.yaml").write_text("a: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert rl.load_config("sft", "sft.seed=3").sft.seed == 3
        assert compose("theirs").a == 1


@pytest.mark.parametrize("arguments", [("ppo",), ("dpo", ["dpo.seed=1"]), ("dpo", "dpo.sead=1")])
def test_a_bad_config_is_an_input_error(arguments):
    with pytest.raises(rl.InputError):
        rl.load_config(*arguments)


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_eval_of_the_exported_model_repeats_the_runs_last_validation(tiny_model, tmp_path, capsys, algorithm):
    settings = overrides(
        algorithm, tiny_model("llama"), tmp_path / "run", "precision=float32", f"{algorithm}.max_num_steps=2"
    )
    if algorithm == "grpo":
        settings += [f"grpo.rewards=['{EXAMPLES.parent}/tests/support/user_functions.py:vowels']"]
    result = rl.run(rl.load_config(algorithm, *settings))
    assert [{"step": step} | metrics for step, metrics in result.history.items()] == read_metrics(result.output_dir)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    assert main(["eval", algorithm, "--config", "run/config.yaml", f"policy.model_name={result.model_dir}"]) == 0
    scored = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scored == {name: value for name, value in result.metrics.items() if name.startswith("validation/")}
    assert files == {path: path.stat().st_mtime_ns for path in files}
    added = [path.name for path in tmp_path.rglob("*") if path.is_file() and path not in files]
    assert added == ["validation_samples.jsonl"] * (algorithm == "grpo")


def test_eval_says_when_it_has_no_reference_or_no_validation_data(tiny_model, tmp_path, capsys):
    path, model = write_jsonl(tmp_path / "a.jsonl", ROWS), f"policy.model_name={tiny_model('llama')}"
    scored = rl.evaluate(rl.load_config("dpo", *LOCAL, model, f"data.validation.data_path={path}"))
    assert (scored["validation/loss"], scored["validation/num_valid_samples"]) == (pytest.approx(math.log(2)), 8)
    assert "Reference: the model itself" in capsys.readouterr().out
    assert main(["eval", "dpo", *LOCAL, model, f"data.train.data_path={path}"]) == 2
    assert "name it with data.validation.data_path" in capsys.readouterr().err
    assert rl.load_config("grpo", "data.validation.data_path=a").policy.generation.max_new_tokens == 256


def test_another_reference_gives_the_stock_loss(tiny_model, tmp_path):
    settings = f"dpo.reference_model_name={tiny_model('qwen2')}", "data.shuffle=false", "dpo.max_num_steps=1"
    folder = run("dpo", tiny_model("llama"), tmp_path / "run", "precision=float32", *settings)
    rows = load(tmp_path / "dpo-train.jsonl").train
    expected = stock_dpo_loss(stock_model(tiny_model("llama")), stock_model(tiny_model("qwen2")), rows[:3])
    assert read_metrics(folder)[1]["train/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_registered_loss_is_what_is_trained(unbroken, tiny_model, tmp_path):
    for name, sign in (("same", -1), ("opposite", 1)):
        rl.register_loss(name)(lambda batch, sign=sign: sign * batch.scores.logprobs.sum() / batch.totals.tokens)
    assert_same_weights(run("sft", tiny_model("llama"), tmp_path / "same", "sft.loss=same"), unbroken("sft"))
    first, *_, last = read_metrics(run("sft", tiny_model("llama"), tmp_path / "opposite", "sft.loss=opposite"))
    assert last["validation/perplexity"] > first["validation/perplexity"] > 100  # which is not that of its own loss


@pytest.mark.long
def test_a_loss_reaches_rays_workers_without_its_files(tiny_model, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "my_weights.py").write_text("def weight():\n    return 2.0\n")
    text = "import my_weights\ndef doubled(b): return -my_weights.weight() * b.scores.logprobs.sum() / b.totals.tokens"
    (folder / "losses.py").write_text(text)
    settings = f"sft.loss='{folder}/losses.py:doubled'", "cluster.launcher=ray", "sft.max_num_steps=1"
    first = read_metrics(run("sft", tiny_model("llama"), tmp_path / "run", *settings))[0]
    assert first["validation/loss"] == pytest.approx(2 * math.log(first["validation/perplexity"]))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda batch: 1 / 0, rl.RunError, r"sft.loss: mine failed: ZeroDivisionError at line \d+"),
        (lambda batch: batch.scores.logprobs, rl.RunError, "gave a tensor of shape"),
        (lambda batch: 1.0, rl.RunError, "gave float for the loss"),
        (lambda batch: torch.ones(()), rl.RunError, "does not depend on batch.scores"),
        (lambda batch: rl.LossOutput(s := batch.scores.logprobs.sum(), {"loss": s}), rl.RunError, "logs itself"),
        (lambda: 0, rl.InputError, r"should take \(batch\)"),
        (None, rl.InputError, "expected a registered name or file.py:function, got 'mine'"),
    ],
)
def test_a_bad_loss_is_named(tiny_model, tmp_path, function, kind, message):
    if function:
        rl.register_loss("mine")(function)
    with pytest.raises(kind, match=message):
        run("sft", tiny_model("llama"), tmp_path / "run", "sft.loss=mine")


def test_a_name_must_be_given_and_must_not_hide_a_built_in_one():
    with pytest.raises(rl.InputError, match="needs a name"):
        rl.register_reward(lambda prompt, completion, row: 0)
    rl.register_reward("math")(lambda prompt, completion, row: 0)
    with pytest.raises(rl.InputError, match="math is built in"):
        rl.run(rl.load_config("grpo"))
