"""A resume notices what has changed outside the config: copies of the run, users' code and the reference."""

import functools
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.grpo.saved_rollout import outdating_changes
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.runner.changes import changed_settings, edited_code
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.user_code import REGISTERED, find_function
from tests.support.resuming import results, resume_point, run

ASYNC = "grpo.async_grpo.enabled=true"


def as_an_earlier_version_stored_it(folder):
    record = json.loads((folder / "run.json").read_text())
    del record["folders"]
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old"])
def test_a_copy_cannot_take_the_originals_checkpoints(tiny_model, tmp_path, monkeypatch, is_old):
    def begins_after(folder, checkpoint_dir="saved"):
        setting = f"checkpointing.checkpoint_dir={checkpoint_dir}"
        return resume_point("sft", tiny_model("llama"), Path.cwd() / folder, setting).step

    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    run("sft", tiny_model("llama"), Path.cwd() / "run", "checkpointing.checkpoint_dir=saved", "sft.max_num_steps=1")
    if is_old:
        as_an_earlier_version_stored_it(Path("run"))
    shutil.copytree("run", "copy")
    Path("copy/checkpoints").symlink_to("../saved")
    Path("link").symlink_to("run")
    for checkpoint_dir in ("saved", "copy/../saved", "null"):
        with pytest.raises(InputError, match=f"belongs to the run in {tmp_path}/project/run; .* copy the checkpoints"):
            begins_after("copy", checkpoint_dir)
    shutil.copytree("saved", "its_own")
    assert begins_after("run") == begins_after("link") == begins_after("copy", "its_own") == 1

    monkeypatch.chdir(shutil.copytree(".", tmp_path / "whole copy", symlinks=True))
    assert begins_after("run") == 1

    monkeypatch.chdir(tmp_path / "project")
    Path("saved/step_1").rename("step_1")  # as before the first checkpoint
    with pytest.raises(InputError, match="belongs to the run in"):
        begins_after("copy")
    Path("step_1").rename("saved/step_1")
    Path("run").rename("moved")
    assert begins_after("moved") == 1


def test_replaced_reference_weights_are_refused_and_moved_ones_are_not(tiny_model, tmp_path):
    arguments = "dpo", tiny_model("llama"), tmp_path / "run"
    reference = shutil.copytree(tiny_model("qwen2"), tmp_path / "reference")
    run(*arguments, f"dpo.reference_model_name={reference}", "dpo.max_num_steps=1")
    moved = reference.rename(tmp_path / "moved")
    shutil.copytree(tiny_model("llama"), reference)
    assert resume_point(*arguments, f"dpo.reference_model_name={moved}").step == 1
    with pytest.raises(InputError, match=r"differs in its reference \(the content of dpo.reference_model_name"):
        resume_point(*arguments, f"dpo.reference_model_name={reference}")


def test_an_edited_reward_is_noticed_and_its_saved_rollout_dropped(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "edited_scale.py").write_text("SCALE = 1.0\n")
    (tmp_path / "rewards.py").write_text("from edited_scale import SCALE\ndef mine(*_): return SCALE\n")
    arguments = "grpo", tiny_model("llama"), tmp_path / "run", ASYNC, f"grpo.rewards=['{tmp_path}/rewards.py:mine']"
    run(*arguments, "grpo.max_num_steps=1")
    (tmp_path / "edited_scale.py").write_text("SCALE = 25.0\n")
    run(*arguments, "grpo.max_num_steps=1")
    edit = f"grpo.rewards: {tmp_path}/edited_scale.py has been edited"
    assert f"Warning: {edit} since the run finished" in capsys.readouterr().out

    history = results(run(*arguments, "grpo.max_num_steps=2"))
    assert [step["train/reward"] for step in history[1:]] == [1, 25]
    printed = capsys.readouterr().out
    assert f"Warning: {edit} since the checkpoint" in printed
    assert f"The saved rollout of step 2 is dropped, and is sampled again: {edit}" in printed

    history = results(run(*arguments, "grpo.max_num_steps=3", "grpo.reward_weights=[2]"))
    assert history[-1]["train/reward"] == 50
    printed = capsys.readouterr().out
    assert "is sampled again: grpo.reward_weights None -> [2.0]" in printed
    assert "edited" not in printed.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("key", "kind", "is_registered"),
    [("grpo.loss", "loss", False), ("grpo.environment", "environment", False), ("grpo.loss", "loss", True)],
)
def test_each_kind_of_users_code_is_compared(tiny_model, tmp_path, monkeypatch, key, kind, is_registered):
    def record(value):
        (tmp_path / "helpers/values.py").write_text(f"VALUE = {value}\n")
        text = f"{tmp_path}/mine.py:mine"
        if is_registered:
            rl.register_loss("mine")(find_function(kind, key, text))
        settings = [f"{key}={'mine' if is_registered else text}", f"grpo.max_rollout_turns={1 + (kind != 'loss')}"]
        return resume_point("grpo", tiny_model("llama"), tmp_path / "run", *settings).record

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(REGISTERED, "loss", {})
    (tmp_path / "helpers").mkdir()
    (tmp_path / "mine.py").write_text("def mine(*_):\n    from helpers import values\n")
    first = record(1)
    assert edited_code(first, record(1)) == {}
    (text,) = edited_code(first, record(2)).values()
    assert text.startswith(key)
    assert text.endswith("helpers/values.py has been edited")


@pytest.mark.parametrize(
    ("setting", "is_dropped"),
    [
        ("policy.generation.temperature=0.5", True),
        ("policy.generation.stop_strings=[a]", True),
        ("grpo.num_generations_per_prompt=3", True),
        ("grpo.normalize_rewards=false", True),
        ("data.columns.answer=gold", True),
        ("policy.tokenizer.chat_template_kwargs.style=short", True),
        ("policy.optimizer.kwargs.lr=0.1", False),
        ("loss_fn.ratio_clip_max=0.3", False),
        ("policy.generation.cpu_replicas=2", False),
    ],
)
def test_only_what_decided_a_rollout_outdates_it(setting, is_dropped):
    key, _, text = setting.partition("=")
    nested = functools.reduce(lambda value, name: {name: value}, reversed(key.split(".")), yaml.safe_load(text))
    defaults = GRPOConfig().model_dump(mode="json")
    changed = GRPOConfig(**nested).model_dump(mode="json")
    for earlier, now in ((defaults, changed), (changed, defaults), ({}, changed)):
        changes = changed_settings(earlier, now, defaults)
        assert list(changes) == [key]
        assert bool(outdating_changes(Checkpoint(Path(), {}, changes))) == is_dropped
