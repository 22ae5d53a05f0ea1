"""Whole runs of distillation, on policy and off."""

import shutil

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from tests.support.resuming import assert_same_run, overrides, resume_point, run, stopped_after
from tests.support.runs import read_metrics
from tests.support.tiny import tiny_tokenizer

ON_POLICY = "policy.generation.max_new_tokens=6", "distillation.num_generations_per_prompt=2"
OFF_POLICY = "distillation.on_policy=false", "distillation.kl_type=forward", "distillation.topk_logits_k=20"


@pytest.fixture
def teacher(tiny_model):
    return f"teacher.model_name={tiny_model('wide llama')}"


@pytest.mark.parametrize("mode", [ON_POLICY, OFF_POLICY], ids=["on", "off"])
def test_it_learns_resumes_to_the_bit_and_is_evaluated(unbroken, tiny_model, teacher, tmp_path, mode):
    settings = teacher, "precision=float32", *mode
    folder = unbroken("distillation", *settings)
    first, *steps = read_metrics(folder)
    assert steps[-1]["validation/loss"] < 0.9 * first["validation/loss"]
    assert "validation/accuracy" not in first
    if mode is ON_POLICY:
        assert {(step["train/sampler_must_be_exact"], step["train/sampler_mismatched_tokens"]) for step in steps} == {
            (1, 0)
        }
    with stopped_after(4):
        run("distillation", tiny_model("llama"), tmp_path / "run", *settings)
    other = f"teacher.model_name={tiny_model('qwen3')}"
    with pytest.raises(rl.InputError, match="differs in its teacher"):
        resume_point("distillation", tiny_model("llama"), tmp_path / "run", *settings, other)
    assert_same_run(run("distillation", tiny_model("llama"), tmp_path / "run", *settings), folder)
    config = rl.load_config("distillation", *overrides("distillation", folder / "model", tmp_path / "eval", *settings))
    assert rl.evaluate(config)["validation/loss"] == pytest.approx(steps[-1]["validation/loss"], rel=1e-5)


def test_its_own_samples_give_exactly_0_and_rewards_are_logged(tiny_model, tmp_path):
    settings = (
        f"teacher.model_name={tiny_model('llama')}",
        "distillation.rewards=[format]",
        "distillation.max_num_steps=2",
    )
    _, *steps = read_metrics(run("distillation", tiny_model("llama"), tmp_path / "run", *settings, *ON_POLICY))
    assert [(step["train/loss"], step["train/reward/format"]) for step in steps] == [(0, 0)] * 2


def test_no_teacher_and_another_vocabulary_are_refused(tiny_model, tmp_path):
    with pytest.raises(rl.InputError, match=r"teacher\.model_name is not set"):
        run("distillation", tiny_model("llama"), tmp_path / "run")
    other = shutil.copytree(tiny_model("llama"), tmp_path / "other")
    tiny_tokenizer(metaspace=True).save_pretrained(other)
    with pytest.raises(rl.InputError, match=rf"'{other}' has another vocabulary than .* in the teacher's"):
        run("distillation", tiny_model("llama"), tmp_path / "run", f"teacher.model_name={other}")


@pytest.mark.parametrize(("command", "shown"), [("preview", "What comes after"), ("plan", "  teacher  ")])
def test_preview_and_plan_take_it(tiny_model, teacher, capsys, command, shown):
    assert main([command, "distillation", f"policy.model_name={tiny_model('llama')}", teacher]) == 0
    assert shown in capsys.readouterr().out
