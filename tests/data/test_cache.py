import json
import os
import shutil

import pyarrow as pa
import pytest

from nemo_rl_lite.data import cache, prepare
from nemo_rl_lite.data.readers import json as json_rows
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import load
from tests.support.runs import write_jsonl
from tests.support.tiny import CHATML, tiny_tokenizer

ROWS = [{"prompt": f"What is {n}?", "chosen": "z " * (n % 30), "rejected": n / 4} for n in range(200)]


@pytest.fixture
def cached_load(tmp_path, capsys):
    """Also says whether the cache had the rows."""

    def run(rows=ROWS, **settings):
        dataset = load(write_jsonl(tmp_path / "a.jsonl", rows), **{"cache_dir": str(tmp_path / "cache")} | settings)
        run.printed = capsys.readouterr().out
        return list(dataset.train), "from the cache" in run.printed

    return run


def test_a_second_start_tokenizes_nothing_and_reports_the_same(cached_load, monkeypatch):
    groups, hit = cached_load(max_length=50)
    printed = cached_load.printed
    monkeypatch.delattr(prepare.Recorder, "record")
    assert (hit, cached_load(max_length=50, shuffle=False)) == (False, (groups, True))
    assert "dropped as over" in printed
    assert cached_load.printed.replace(", from the cache", "") == printed


@pytest.mark.parametrize(
    "change",
    [
        {"rows": [ROWS[0] | {"prompt": "What is 1?"}, *ROWS[1:]]},
        {"tokenizer": tiny_tokenizer(metaspace=True)},
        {"tokenizer": tiny_tokenizer("a" + CHATML)},
        {"system_prompt": "s"},
        {"max_length": 50},
        {"algorithm": "sft"},
        {"columns": {"chosen": "rejected", "rejected": "chosen"}},
    ],
    ids=["content", "vocabulary", "template", "system prompt", "length", "algorithm", "columns"],
)
def test_whatever_changes_the_tokens_misses_the_cache(cached_load, change):
    (before, _), (after, hit) = cached_load(), cached_load(**change)
    assert not hit
    assert before != after


def test_rows_are_mapped_and_not_loaded(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    load(path)
    before = pa.total_allocated_bytes()
    dataset = load(path)
    assert pa.total_allocated_bytes() - before < 2000 < sum(sum(group.sequence_lengths) for group in dataset.train)


def test_a_damaged_entry_is_made_again_and_a_failure_leaves_nothing(cached_load, tmp_path):
    groups, _ = cached_load()
    (file,) = tmp_path.glob("cache/*/rows.arrow")
    file.write_bytes(file.read_bytes()[:999])
    assert cached_load() == (groups, False)
    assert "is damaged" in cached_load.printed
    with pytest.raises(InputError):
        cached_load([{}])
    assert list(tmp_path.glob("cache/*")) == [file.parent]
    with pytest.raises(InputError, match=r"data\.cache_dir: cannot write"):
        cached_load(cache_dir=str(file))


def flip_a_token(entry, other):
    content = (entry / "rows.arrow").read_bytes()
    ids = pa.ipc.open_file(content).get_batch(0)["prompt"].values.to_numpy().tobytes()
    (entry / "rows.arrow").write_bytes(content.replace(ids, bytes([ids[0] ^ 1]) + ids[1:]))


def edit_the_summary(entry, other):
    (entry / "summary.json").write_text((entry / "summary.json").read_text().replace("200", "199"))


def copy_another_entry(entry, other):
    shutil.copytree(other, entry, dirs_exist_ok=True)


@pytest.mark.parametrize("damage", [flip_a_token, edit_the_summary, copy_another_entry])
def test_damage_that_still_parses_is_noticed(cached_load, tmp_path, damage):
    cached_load(ROWS[:9])
    (other,) = tmp_path.glob("cache/*")
    groups, _ = cached_load()
    (entry,) = set(tmp_path.glob("cache/*")) - {other}
    damage(entry, other)
    assert cached_load() == (groups, False)
    assert "is damaged" in cached_load.printed


def test_a_damaged_entry_that_cannot_be_removed_is_refused(cached_load, tmp_path, monkeypatch):
    cached_load()
    flip_a_token(*tmp_path.glob("cache/*"), None)
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    with pytest.raises(InputError, match="is damaged, and could not be replaced"):
        cached_load()


@pytest.mark.parametrize("change", ["edited", "half written", "edited and put back"])
def test_a_file_that_changes_while_it_is_read_is_refused_and_not_cached(cached_load, tmp_path, monkeypatch, change):
    path = tmp_path / "a.jsonl"

    def prepare_while_it_changes(*arguments):
        text = path.read_text()
        status = path.stat()
        path.write_text(text[:-9] if change == "half written" else text.replace("What", "Who?"))
        summary = prepare.prepare(*arguments)
        if change == "edited and put back":
            path.write_text(text)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return summary

    monkeypatch.setattr(cache, "prepare", prepare_while_it_changes)
    with pytest.raises(InputError, match=r"a\.jsonl: changed while it was being read"):
        cached_load()
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_give_the_same_rows_in_order_and_the_first_bad_one(cached_load, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "CHUNK_ROWS", 7)
    assert cached_load(num_workers=3) == cached_load(num_workers=1, cache_dir=str(tmp_path / "other"))
    with pytest.raises(InputError, match="line 151: field 'chosen'"):
        cached_load([*ROWS[:150], *[{}] * 50], num_workers=3)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_through_a_small_window(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 150)
    (tmp_path / "a.json").write_text(text := json.dumps(ROWS, indent=indent))
    assert list(load(tmp_path / "a.json").train) == list(load(write_jsonl(tmp_path / "a.jsonl", ROWS)).train)
    (tmp_path / "a.json").write_text(text.replace('"What is 150?"', "oops"))
    with pytest.raises(InputError, match=f"line {753 if indent else 1}: not valid JSON"):
        load(tmp_path / "a.json")
