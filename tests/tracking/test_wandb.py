import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

from nemo_rl_lite.algorithms.dpo import run_dpo
from tests.support.runs import local_config, read_metrics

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
    run = run_dpo(local_config(tiny_model("llama"), tmp_path, logger={"wandb": {"project": "tests", "name": "mine"}}))
    assert "wandb: offline, as asked" in capsys.readouterr().out
    records = list(read_records(next(run.glob("wandb/offline-run-*/*.wandb"))))
    start = next(record.run for record in records if record.HasField("run"))
    assert (start.project, start.display_name) == ("tests", "mine")
    assert json.loads(next(item.value_json for item in start.config.update if item.key == "dpo"))["max_num_steps"] == 2
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [{"step": row["_step"]} | {k: v for k, v in row.items() if k[0] != "_"} for row in history] == read_metrics(
        run
    )
