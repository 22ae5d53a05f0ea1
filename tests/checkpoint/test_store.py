"""Checkpoints on the disk: which are kept, and what damage, a failed write or a full disk does."""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
import torch

from nemo_rl_lite.checkpoint.store import FORMAT, CheckpointStore
from nemo_rl_lite.checkpoint.tensors import Part, Reader, sha256, write_parts
from nemo_rl_lite.config.schema import CheckpointingConfig
from nemo_rl_lite.model import state
from nemo_rl_lite.utils.errors import InputError
from tests.support.resuming import after_logging, assert_same_run, overrides, results, run, saved_steps, stopped_after

EVERY_STEP = "checkpointing.save_period=1"


def commit(store, step, **metrics):
    partial = store.new_partial(step)
    checksum = write_parts(partial / "rank_0.safetensors", {"a": Part(torch.full((2,), float(step)), (0,))})
    store.commit(partial, {"step": step, "metrics": metrics}, [checksum])
    store.prune()


def test_any_region_is_read_from_any_split(tmp_path):
    whole = torch.randn(7, 6)
    corners = itertools.product([(0, 3), (3, 4), (4, 7)], [(0, 2), (2, 6)])
    for n, (rows, columns) in enumerate(corners):
        write_parts(tmp_path / str(n), {"w": Part(whole[slice(*rows), slice(*columns)].clone(), (rows[0], columns[0]))})
    reader = Reader(list(tmp_path.iterdir()))
    assert torch.equal(reader.read("w"), whole)
    for rows, columns in itertools.product(*(itertools.combinations_with_replacement(range(n), 2) for n in (8, 7))):
        assert torch.equal(reader.read("w", region := (slice(*rows), slice(*columns))), whole[region])
    with pytest.raises(InputError, match=r"has the shape \[7, 6\]"):
        reader.read("w", (slice(0, 8), slice(0, 6)))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [5, 10]),
        ({"keep_top_k": None}, [1, 2, 3, 4, 5, 10]),
        ({"metric_name": "validation/loss"}, [2, 5, 10]),
        ({"metric_name": "validation/loss", "keep_top_k": 1, "higher_is_better": True}, [1, 10]),
        ({"metric_name": "validation/accuracy", "keep_top_k": 1}, [1, 10]),
    ],
)
def test_the_best_and_the_latest_are_kept(tmp_path, settings, kept):
    store = CheckpointStore(tmp_path, CheckpointingConfig(**settings))
    for step, value in {1: 9.0, 2: 1.0, 3: float("nan"), 4: None, 5: 2.0, 10: 5.0}.items():
        commit(store, step, **({} if value is None else {"validation/loss": value, "validation/accuracy": value}))
    assert {path.name for path in tmp_path.iterdir()} == {f"step_{step}" for step in kept}


def test_a_failure_at_any_file_operation_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def counted(operation):
        def run_or_die(*arguments, **options):
            if next(countdown) <= 0:
                raise Killed
            return operation(*arguments, **options)

        return run_or_die

    latest = []
    for moment in itertools.count():
        store = CheckpointStore(tmp_path / str(moment), CheckpointingConfig(keep_top_k=1))
        commit(store, 1)
        with monkeypatch.context() as patches:
            countdown = itertools.count(moment, -1)
            for name in ("mkdir", "rename", "fsync", "unlink", "rmdir"):
                patches.setattr(os, name, counted(getattr(os, name)))
            try:
                commit(store, 2)
                break
            except Killed:
                pass
        latest.append(store.latest().step)
        store.tidy()
        assert {path.name for path in store.folder.iterdir()} <= {"step_1", "step_2"}
    assert latest == sorted(latest)
    assert min(latest.count(1), latest.count(2)) >= 5


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("name", ["rank_0.safetensors", "state.json", "SHA256SUMS"])
def test_any_damage_is_named(tmp_path, capsys, name, damage):
    store = CheckpointStore(tmp_path, CheckpointingConfig())
    commit(store, 1)
    commit(store, 2)
    damage(tmp_path / "step_2" / name)
    assert store.latest().step == 1
    assert name in capsys.readouterr().out.partition("step_2 is damaged")[2]
    damage(tmp_path / "step_1" / name)
    with pytest.raises(InputError, match=r"every checkpoint in .* is damaged"):
        store.latest()


def test_a_run_goes_on_from_the_checkpoint_before_a_damaged_one(unbroken, tiny_model, tmp_path, monkeypatch):
    with stopped_after(5):
        run("dpo", tiny_model("llama"), folder := tmp_path / "run", EVERY_STEP)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder / "checkpoints/step_5", check=True)
    flip_a_bit(folder / "checkpoints/step_5/rank_0.safetensors")
    monkeypatch.setattr(torch, "load", None)  # nothing that could run code from a file
    monkeypatch.setattr(pickle, "load", None)
    assert_same_run(run("dpo", tiny_model("llama"), folder, EVERY_STEP), unbroken("dpo"))
    assert saved_steps(folder) == ["step_5.damaged", "step_8", "step_9"]
    modes = {path.stat().st_mode for path in (folder / "checkpoints/step_9").iterdir()}
    assert modes == {(folder / "metrics.jsonl").stat().st_mode}


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    store = CheckpointStore(tmp_path, CheckpointingConfig())
    commit(store, 1)
    (path := tmp_path / "step_1/state.json").write_text(json.dumps({"format": 99}))
    (tmp_path / "step_1/SHA256SUMS").write_text(f"{sha256(path)}  state.json\n")
    with pytest.raises(InputError, match=f"has format 99, and this version reads up to {FORMAT}"):
        store.latest()


def test_training_goes_on_while_a_checkpoint_is_written(unbroken, tiny_model, tmp_path, monkeypatch):
    released, write, folder = threading.Event(), state.write_parts, tmp_path / "run"
    monkeypatch.setattr(state, "write_parts", lambda *arguments: released.wait(60) and write(*arguments))

    def release(step):
        if step == 7:
            assert not (folder / "checkpoints/step_4").exists()
            released.set()

    settings = "checkpointing.save_period=4", "checkpointing.keep_top_k=null"
    with after_logging(release):
        run("dpo", tiny_model("llama"), folder, *settings)
    # It holds step 4's state, and not that of the steps that overtook it.
    for later in ("checkpoints/step_8", "checkpoints/step_9", "model"):
        shutil.rmtree(folder / later)
    assert_same_run(run("dpo", tiny_model("llama"), folder, *settings), unbroken("dpo"))


def test_a_run_keeps_its_best_by_a_metric(tiny_model, tmp_path):
    settings = "checkpointing.save_period=4", "checkpointing.keep_top_k=1", "checkpointing.higher_is_better=true"
    folder = run("sft", tiny_model("llama"), tmp_path / "run", *settings, "checkpointing.metric_name=validation/loss")
    assert results(folder)[4]["validation/loss"] > results(folder)[8]["validation/loss"]
    assert saved_steps(folder) == ["step_4", "step_9"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["metric_name=validation/loss"], r"save_period \(50\) that is a multiple of sft.val_period \(4\)"),
        (["metric_name=validation/los", "save_period=8"], "is not one of validation/loss, "),
        (["metric_name=loss"], "is not one of train/loss, "),
    ],
)
def test_a_metric_that_could_rank_nothing_is_refused_early(tiny_model, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run("sft", tiny_model("llama"), tmp_path / "run", *(f"checkpointing.{setting}" for setting in settings))


def test_a_full_disk_loses_no_earlier_checkpoint(unbroken, tiny_model, tmp_path):
    """On a real file system, with room for one checkpoint and little more."""
    isolated, disk = ["unshare", "--map-root-user", "--mount"], tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("unshare") or subprocess.run([*isolated, "mount", "-t", "tmpfs", "none", disk]).returncode:
        pytest.skip("needs mount namespaces")
    size = sum(path.stat().st_size for path in (unbroken("dpo") / "checkpoints/step_9").iterdir()) * 5 // 4
    script = 'mount -t tmpfs -o size=$1 none "$0" && shift && { "$@"; code=$?; cp -r "$0" "$0.copy"; exit $code; }'
    settings = overrides("dpo", tiny_model("llama"), disk, "checkpointing.save_period=2")
    command = [*isolated, "sh", "-c", script, disk, str(size), sys.executable, "-m", "nemo_rl_lite.cli", "dpo"]
    done = subprocess.run([*command, *settings], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "No space left on device" in done.stdout.partition("the checkpoint of step 4 could not be written")[2]
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert saved_steps(tmp_path / "disk.copy") == ["step_2"]
    assert_same_run(run("dpo", tiny_model("llama"), tmp_path / "disk.copy"), unbroken("dpo"))
