import json

import pyarrow as pa
import pytest

from nemo_rl_lite.data import prepare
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
