"""A resumed run is the same run, and no other run is taken for it."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.algorithms.dpo import algorithm as dpo
from nemo_rl_lite.algorithms.grpo.algorithm import GRPO
from nemo_rl_lite.checkpoint.store import ALGORITHM_TENSORS, FORMAT
from nemo_rl_lite.cli import main
from nemo_rl_lite.model.optimizer import CompensatedAdamW
from nemo_rl_lite.runner.signals import StopRequest, deferring_signals
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.algorithms.test_dpo import poisoned
from tests.support.marks import slow
from tests.support.resuming import (
    after_logging,
    assert_same_run,
    assert_same_weights,
    results,
    run,
    stopped_after,
)

ASYNC, COSINE, FP8 = "grpo.async_grpo.enabled=true", "policy.scheduler.name=cosine", "policy.fp8_cfg.enabled=true"
MID_EPOCH, EPOCHS_END, TWICE = [2], [3], [4, 6]  # the second stop is at an epoch's end


@pytest.mark.parametrize(
    ("algorithm", "settings", "stops"),
    [
        *(slow(algorithm, (), MID_EPOCH) for algorithm in ("sft", "dpo", "grpo")),
        *(slow(algorithm, (), EPOCHS_END) for algorithm in ("sft", "dpo", "grpo")),
        *((algorithm, (), TWICE) for algorithm in ("sft", "dpo", "grpo")),
        *(("grpo", (ASYNC,), stops) for stops in (MID_EPOCH, EPOCHS_END, TWICE)),  # it samples across an epoch's end
    ],
    ids=str,
)
def test_a_stopped_run_ends_in_the_same_bits(unbroken, tiny_model, tmp_path, capsys, algorithm, settings, stops):
    arguments = algorithm, tiny_model("llama"), tmp_path / "run", COSINE, *settings
    for last in stops:
        with stopped_after(last):
            run(*arguments)
    assert_same_run(run(*arguments), unbroken(algorithm, COSINE, *settings))
    assert f"step_{stops[-1]}, after step {stops[-1]} of 9" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        ("policy.dtensor_cfg.lora_cfg.enabled=true", "precision=bfloat16"),
        ("dpo.reference=precomputed",),
        (FP8, "policy.fp8_cfg.amax_history_len=3"),
    ],
    ids=str,
)
def test_each_kind_of_reference_is_the_same_after_a_resume(unbroken, tiny_model, tmp_path, settings):
    with stopped_after(4):
        run("dpo", tiny_model("llama"), tmp_path / "run", *settings)
    assert_same_run(run("dpo", tiny_model("llama"), tmp_path / "run", *settings), unbroken("dpo", *settings))
    assert results(tmp_path / "run")[5]["train/ref_logprob_max_abs_diff"] > 0


@pytest.mark.parametrize("lost", ["optimizer", "rollout"])
def test_the_comparison_notices_lost_state(unbroken, tiny_model, tmp_path, monkeypatch, lost):
    with stopped_after(2):
        run("grpo", tiny_model("llama"), tmp_path / "run", COSINE, ASYNC)
    load, resume = CompensatedAdamW.load_state, GRPO.resume
    if lost == "optimizer":
        monkeypatch.setattr(CompensatedAdamW, "load_state", lambda o, p, s: load(o, p, s | {"mean": s["mean"] * 0}))
    else:
        monkeypatch.setattr(GRPO, "resume", lambda g, c: c.state["algorithm"].update(rollouts={}) or resume(g, c))
    resumed = run("grpo", tiny_model("llama"), tmp_path / "run", COSINE, ASYNC)
    with pytest.raises(AssertionError):
        assert_same_weights(resumed, unbroken("grpo", COSINE, ASYNC))


@pytest.mark.parametrize(("algorithm", "settings"), [("dpo", ()), ("grpo", (ASYNC,))], ids=str)
def test_more_steps_extend_a_finished_run(unbroken, tiny_model, tmp_path, capsys, algorithm, settings):
    arguments = algorithm, tiny_model("llama"), tmp_path / "run", *settings
    written = (run(*arguments, f"{algorithm}.max_num_steps=4") / "metrics.jsonl").read_bytes()
    assert (run(*arguments, f"{algorithm}.max_num_steps=4") / "metrics.jsonl").read_bytes() == written
    assert "has finished its 4 steps" in capsys.readouterr().out
    assert_same_run(run(*arguments), unbroken(algorithm, *settings))
    assert f"changed since: {algorithm}.max_num_steps 4 -> None" in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x07")], ids=["lost", "changed"]
)
def test_a_damaged_rollout_makes_the_run_resume_from_the_checkpoint_before(unbroken, tiny_model, tmp_path, damage):
    arguments = "grpo", tiny_model("llama"), tmp_path / "run", ASYNC, "checkpointing.save_period=2"
    with stopped_after(4):
        run(*arguments)
    damage(tmp_path / "run/checkpoints/step_4" / ALGORITHM_TENSORS)
    assert_same_run(run(*arguments), unbroken("grpo", ASYNC))
    assert (tmp_path / "run/checkpoints/step_4.damaged").exists()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("algorithm", "family", "setting", "message"),
    [
        ("sft", "llama", "precision=float32", r"its algorithm \(dpo -> sft\)"),
        ("dpo", "qwen2", "precision=float32", r"its model \(policy.model_name .*llama -> .*qwen2\)"),
        ("dpo", "llama", "data.system_prompt=Hello", r"its training data \(.*data.system_prompt None -> Hello\)"),
        ("dpo", "llama", "dpo.seed=1", r"its seed \(42 -> 1\)"),
        ("dpo", "llama", "policy.train_global_batch_size=2", r"its rows a step \(3 -> 2\)"),
        ("dpo", "llama", "policy.dtensor_cfg.lora_cfg.enabled=true", "its LoRA"),
        ("dpo", "llama", "policy.optimizer.kwargs.lr=0.5", r"a finished run with other settings \(policy.optimizer"),
        ("dpo", "llama", "dpo.max_num_steps=5", "step_9 is past the end of this run"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(unbroken, tiny_model, algorithm, family, setting, message):
    before = contents(folder := unbroken("dpo"))
    with pytest.raises(InputError, match=message):
        run(algorithm, tiny_model(family), folder, setting)
    assert contents(folder) == before


def test_other_answers_to_the_same_prompts_are_other_data(tmp_path):
    from tests.support.data import load
    from tests.support.runs import write_jsonl

    paths = (write_jsonl(tmp_path / f"{n}.jsonl", [{"prompt": "2 + 2?", "answer": a}]) for n, a in enumerate("445"))
    first, same, other = (load(path, algorithm="grpo").fingerprint for path in paths)
    assert first == same != other


def test_a_run_and_its_model_may_move(unbroken, tiny_model, tmp_path):
    with stopped_after(2):
        run("dpo", tiny_model("llama"), tmp_path / "run")
    moved = shutil.copytree(tiny_model("llama"), tmp_path / "model"), (tmp_path / "run").rename(tmp_path / "moved")
    assert_same_run(run("dpo", *moved), unbroken("dpo"))


def test_a_checkpoint_dir_elsewhere_belongs_to_one_run(unbroken, tiny_model, tmp_path):
    elsewhere = f"checkpointing.checkpoint_dir='{tmp_path}/saved'"
    with stopped_after(2):
        run("dpo", tiny_model("llama"), tmp_path / "run", elsewhere)
    with pytest.raises(InputError, match=f"belongs to the run in {tmp_path}/run"):
        run("dpo", tiny_model("llama"), tmp_path / "other", elsewhere)
    assert not (tmp_path / "other").exists()
    with pytest.raises(InputError, match="has no checkpoint of it"):
        run("dpo", tiny_model("llama"), tmp_path / "run")
    assert_same_run(run("dpo", tiny_model("llama"), tmp_path / "run", elsewhere), unbroken("dpo"))


def test_a_checkpoint_alone_starts_a_branch(unbroken, tiny_model, tmp_path):
    with stopped_after(2):
        run("dpo", tiny_model("llama"), tmp_path / "run")
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "branch/checkpoints")
    assert results(run("dpo", tiny_model("llama"), tmp_path / "branch")) == results(unbroken("dpo"))[3:]


def test_two_runs_cannot_share_a_folder(unbroken, tiny_model, tmp_path):
    def start_another(step):
        with pytest.raises(InputError, match="output_dir: another run is using"):
            run("dpo", tiny_model("llama"), tmp_path / "run")

    with after_logging(lambda step: step == 2 and start_another(step)):
        assert_same_run(run("dpo", tiny_model("llama"), tmp_path / "run"), unbroken("dpo"))


def test_steps_logged_after_the_checkpoint_are_logged_once(unbroken, tiny_model, tmp_path):
    arguments = "grpo", tiny_model("llama"), tmp_path / "run", ASYNC, "checkpointing.save_period=4"
    for crash in (2, 7):  # before the first checkpoint, and after it
        with after_logging(lambda step, crash=crash: 1 / (step - crash)), pytest.raises(ZeroDivisionError):
            run(*arguments)
        with (tmp_path / "run/metrics.jsonl").open("a") as log:
            log.write('{"step": 3, "cut sh')
    assert_same_run(run(*arguments), unbroken("grpo", ASYNC))


def test_non_finite_steps_are_counted_across_a_resume(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(dpo, "dpo_loss", poisoned)
    with stopped_after(2):
        run("dpo", tiny_model("llama"), tmp_path / "run")
    with pytest.raises(RunError, match="3 step"):
        run("dpo", tiny_model("llama"), tmp_path / "run")
    assert results(tmp_path / "run")[-1]["step"] == 3


def test_without_checkpointing_nothing_is_saved_or_overwritten(tiny_model, tmp_path):
    arguments = "sft", tiny_model("llama"), tmp_path / "run", "checkpointing.enabled=false"
    assert not (run(*arguments, "sft.max_num_steps=1") / "checkpoints").exists()
    with pytest.raises(InputError, match="has no checkpoint of it"):
        run(*arguments)


def test_a_second_signal_stops_at_once_but_an_echo_does_not():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with deferring_signals(request := StopRequest()):
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGTERM)
        assert request.number == signal.SIGINT
        request.time = time.monotonic() - 5
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_each_format_opens(tmp_path, monkeypatch, capsys, number):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format_{number}"), tmp_path / "stored"))
    assert json.loads(Path("run/checkpoints/step_2/state.json").read_text())["format"] == number
    command = ["grpo", "--config", "run/config.yaml", "output_dir=run"]
    command += ["cluster.launcher=local", "cluster.cpu_workers_per_node=1"]

    def weights(path="run/model/model.safetensors"):
        return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])

    stored, history = weights(), results(Path("run"))
    shutil.rmtree("run/model")
    assert main(command) == 0
    assert torch.equal(weights(), stored)
    assert ("the amax histories of 2 ranks were merged by maximum" in capsys.readouterr().out) == (number == 1)

    assert main([*command, "grpo.max_num_steps=3"]) == 0
    *earlier, last = results(Path("run"))
    assert earlier == history
    # The rollout is the stored one. The rest differs by rounding, in another layout and perhaps on another processor.
    expected = json.loads(Path("step_3.json").read_text())
    assert last["train/reward"] == expected["train/reward"]
    assert last["train/weight_version_lag"] == 1  # sampled again, it would have none
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=0.1)
    update = weights("after_step_3.safetensors") - stored
    assert (weights() - stored - update).norm() < 0.25 * update.norm()  # without AdamW's moments it is above 1
