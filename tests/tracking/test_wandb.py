import json
import struct
import time

import psutil
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.terminal import visible
from nemo_rl_lite.workers.loaded_model import LoadedModel
from tests.support.resuming import after_logging, assert_same_run, run, stopped_after
from tests.support.runs import local_config, read_metrics, trained

BLOCK = 32768


def read_records(path):
    """An offline run is a LevelDB log: a 7-byte header, then checksummed pieces that never cross a block."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := BLOCK - at % BLOCK) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""


def test_an_offline_run_holds_the_config_and_every_metric(tiny_model, tmp_path, capsys):
    run = trained(local_config(tiny_model("llama"), tmp_path, logger={"wandb": {"project": "tests", "name": "mine"}}))
    assert "wandb: offline, as asked" in capsys.readouterr().out
    records = list(read_records(next(run.glob("wandb/offline-run-*/*.wandb"))))
    start = next(record.run for record in records if record.HasField("run"))
    assert (start.project, start.display_name) == ("tests", "mine")
    assert json.loads(next(item.value_json for item in start.config.update if item.key == "dpo"))["max_num_steps"] == 2
    assert history_of(records) == read_metrics(run)


def history_of(records):
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return [{"step": row["_step"]} | {key: value for key, value in row.items() if key[0] != "_"} for row in rows]


def test_a_resumed_offline_run_keeps_its_id_and_its_newest_file_has_every_step(tiny_model, tmp_path):
    arguments = "dpo", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true"
    with stopped_after(4):
        run(*arguments)
    time.sleep(1)  # wandb names a folder by the second
    folder = run(*arguments)
    first, second = (list(read_records(path)) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")))
    assert len({record.run.run_id for record in first + second if record.HasField("run")}) == 1
    assert history_of(first) == read_metrics(folder)[:5]
    assert history_of(second) == read_metrics(folder)


def test_training_outlives_wandbs_own_process(unbroken, tiny_model, tmp_path, capsys):
    def kill_wandb(step):
        if step == 2:
            (service,) = (child for child in psutil.Process().children() if "wandb-core" in child.name())
            service.kill()
            service.wait()

    with after_logging(kill_wandb):
        folder = run("dpo", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true")
    assert capsys.readouterr().out.count("Warning: wandb failed") == 1
    assert_same_run(folder, unbroken("dpo"))
    assert history_of(read_records(max(folder.glob("wandb/offline-run-*/*.wandb")))) == read_metrics(folder)
    # And the next run in this process logs again.
    again = run("sft", tiny_model("llama"), tmp_path / "next", "logger.wandb_enabled=true")
    assert history_of(read_records(next(again.glob("wandb/offline-run-*/*.wandb")))) == read_metrics(again)


def records_of(folder):
    return list(read_records(next(folder.glob("wandb/offline-run-*/*.wandb"))))


def test_an_offline_run_holds_the_samples_as_tables_one_alert_and_the_verdict(tiny_model, tmp_path):
    high_error = "policy.generation.exact=false", "grpo.logprob_error_threshold=1"
    folder = run("grpo", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true", *high_error)
    records, samples = records_of(folder), read_metrics(folder, "samples.jsonl")
    paths = [
        json.loads(item.value_json)
        for record in records
        for item in record.history.item
        if list(item.nested_key) == ["samples", "path"]
    ]
    first, last = (json.loads(next(folder.glob(f"wandb/offline-run-*/files/{path}")).read_text()) for path in paths)
    assert first["columns"][:4] == ["step", "prompt", "completion", "reward"]
    assert {row[0] for row in first["data"]} == {1}
    assert [(row[0], row[2], row[3]) for row in last["data"]] == [
        (sample["step"], visible(sample["completion"]), sample["reward"]) for sample in samples
    ]
    alerts = [(record.alert.title, record.alert.level) for record in records if record.HasField("alert")]
    assert alerts == [("The logprob error is high", "WARN"), ("Most replies are cut off", "WARN")]
    summary = {item.key: item.value_json for record in records for item in record.summary.update}
    assert json.loads(summary["numerics"]) == "Take care: the logprob error is high."
    assert json.loads(summary["verdict"]) == "Take care: most replies are cut off; the logprob error is high."
    rewards = {row["step"]: row["validation/reward"] for row in read_metrics(folder) if "validation/reward" in row}
    assert json.loads(summary["best/step"]) == max(rewards, key=rewards.get)


@pytest.mark.parametrize("by_keys", [False, True])
def test_the_project_entity_group_and_tags_come_from_the_keys_or_else_the_environment(
    tiny_model, tmp_path, monkeypatch, by_keys
):
    for name, value in {"PROJECT": "p", "NAME": "n", "ENTITY": "e", "RUN_GROUP": "g", "TAGS": "s,t"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    keys = {"project": "P", "name": "N", "entity": "E", "group": "G", "tags": ["S", "T"]} if by_keys else {}
    wandb.teardown()  # it reads the environment once
    try:
        folder = trained(local_config(tiny_model("llama"), tmp_path, logger={"wandb": keys}))
    finally:
        wandb.teardown()
    start = next(record.run for record in records_of(folder) if record.HasField("run"))
    got = "".join([start.project, start.display_name, start.entity, start.run_group, *start.tags])
    assert got == ("PNEGST" if by_keys else "pnegst")


def test_a_broken_exactness_check_is_an_alert_and_in_the_report(tiny_model, tmp_path, monkeypatch):
    def shifted(model, *arguments, forward=LoadedModel.forward):
        shift = 1e-5 if model.is_reference else 0
        return [output._replace(logprobs=output.logprobs + shift) for output in forward(model, *arguments)]

    monkeypatch.setattr(LoadedModel, "forward", shifted)
    with pytest.raises(RunError, match="logprobs differ"):
        run("dpo", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true")
    alerts = [(r.alert.title, r.alert.level) for r in records_of(tmp_path / "run") if r.HasField("alert")]
    assert alerts == [("The reference is not exact", "ERROR")]
    assert "Do not trust these numbers" in (tmp_path / "run/report.html").read_text()


def test_tensorboard_has_each_step_once_after_a_resume(tiny_model, tmp_path):
    arguments = "sft", tiny_model("llama"), tmp_path / "run", "logger.tensorboard_enabled=true"
    with stopped_after(4):
        run(*arguments)
    folder = run(*arguments)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 10))
    assert [event.value for event in events] == pytest.approx([r["train/loss"] for r in read_metrics(folder)[1:]])
