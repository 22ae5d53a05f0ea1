"""Whole runs of a reward model, and what takes its export."""

import pytest
import torch
from transformers import AutoTokenizer

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from tests.support.resuming import ROWS, assert_same_run, overrides, run, stopped_after
from tests.support.runs import read_metrics
from tests.support.teachers import stock_classifier


def stock_reward(folder, prompt, reply):
    messages = [*prompt, {"role": "assistant", "content": reply}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages).input_ids
    return stock_classifier(folder)(torch.tensor([ids])).logits.item()


def test_it_learns_and_transformers_gives_its_rewards(unbroken):
    folder = unbroken("rm", "precision=float32")
    first, *_, last = read_metrics(folder)
    assert last["validation/loss"] < 0.5 * first["validation/loss"]
    assert last["validation/accuracy"] == 1
    rewards = [
        stock_reward(folder / "model", [{"role": "user", "content": r["prompt"]}], r["chosen"]) for r in ROWS[:2]
    ]
    assert last["validation/rewards_chosen_mean"] == pytest.approx(sum(rewards) / 2, abs=1e-4)


def test_eval_reads_the_exported_score(unbroken, tmp_path):
    folder = unbroken("rm", "precision=float32")
    again = rl.evaluate(rl.load_config("rm", *overrides("rm", folder / "model", tmp_path / "run", "precision=float32")))
    assert again["validation/loss"] == pytest.approx(read_metrics(folder)[-1]["validation/loss"], abs=1e-6)


def test_it_resumes_to_the_bit(unbroken, tiny_model, tmp_path):
    with stopped_after(4):
        run("rm", tiny_model("llama"), tmp_path / "run", "precision=bfloat16")
    resumed = run("rm", tiny_model("llama"), tmp_path / "run", "precision=bfloat16")
    assert_same_run(resumed, unbroken("rm", "precision=bfloat16"))


def test_it_rewards_grpo_and_is_refused_as_a_policy(unbroken, tiny_model, tmp_path):
    model = unbroken("rm", "precision=float32") / "model"
    folder = run(
        "grpo", tiny_model("llama"), tmp_path / "run", f"grpo.rewards=['model:{model}']", "grpo.max_num_steps=1"
    )
    sample = read_metrics(folder, "samples.jsonl")[0]
    assert sample["reward"] == pytest.approx(stock_reward(model, sample["prompt"], sample["completion"]), abs=1e-4)
    with pytest.raises(rl.InputError, match=r"is a reward model .* grpo.rewards=\[model:"):
        run("sft", model, tmp_path / "sft")


@pytest.mark.parametrize(("command", "shown"), [("preview", "SCORED, rejected"), ("plan", "optimizer")])
def test_preview_and_plan_take_it(tiny_model, capsys, command, shown):
    assert main([command, "rm", f"policy.model_name={tiny_model('llama')}"]) == 0
    assert shown in capsys.readouterr().out
