import gzip
import json

import pytest

from nemo_rl_lite.data.mixture import indices_of_step
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import assistant, chatml, load, texts, user
from tests.support.runs import write_jsonl

ROW = {"prompt": "Café?", "chosen": "1.50", "rejected": "no\u2028way"}
LINE = json.dumps(ROW, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}".encode(),
        f"\r\n{LINE}\r\n  \r\n{LINE}\r\n".encode("utf-8-sig"),
        f"{LINE}\r{LINE}\r".encode("utf-16"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
        f"{LINE}\n{LINE}".replace('"1.50"', "1.50").replace('"prompt"', '" Prompt"').encode(),
        json.dumps([ROW, ROW], indent=2).encode(),
        (json.dumps(ROW, indent=2) * 2).encode(),
    ],
    ids=["clean", "windows", "utf-16", "joined", "typed loosely", "array", "indented"],
)
@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.json.gz"])
def test_files_as_people_save_them(tmp_path, content, name):
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    expected = [chatml(("user", "Café?")), "1.50<|im_end|>\n", "no\u2028way<|im_end|>\n"]
    assert [texts(group) for group in load(str(tmp_path / name)).train] == [expected] * 2


HISTORY = [user("a"), assistant("b"), user("c")]
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "GPT", "value": "b"}, {"from": "human", "value": "c"}]
WHOLE = {"chosen": [*HISTORY, assistant("same yes")], "rejected": [*HISTORY, assistant("same no")]}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": HISTORY, "chosen": "same yes", "rejected": [assistant("same no")]}, {}),
        (WHOLE, {}),
        ({"prompt": "a", **WHOLE}, {}),
        ({"prompt": HISTORY[:1], **{side: messages[1:] for side, messages in WHOLE.items()}}, {}),
        (
            {"turns": SHAREGPT, "chosen": {"from": "gpt", "value": "same yes"}, "rejected": "same no"},
            {"prompt": "turns"},
        ),
    ],
    ids=["explicit", "implicit", "both", "history in the sides", "sharegpt"],
)
def test_every_shape_scores_only_the_last_reply(tmp_path, row, columns):
    (group,) = load(write_jsonl(tmp_path / "a.jsonl", [row]), columns=columns).train
    prompt = chatml(("user", "a"), ("assistant", "b"), ("user", "c"))
    assert texts(group) == [prompt, "same yes<|im_end|>\n", "same no<|im_end|>\n"]


def test_a_rows_own_system_prompt_wins(tmp_path):
    rows = [ROW, ROW | {"system": "own"}, ROW | {"prompt": [{"role": "system", "content": "own"}, user("Café?")]}]
    groups = load(write_jsonl(tmp_path / "a.jsonl", rows), system_prompt="set").train
    assert [texts(g)[0] for g in groups] == [chatml(("system", s), ("user", "Café?")) for s in ("set", "own", "own")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "field 'rejected': missing or null; expected text or a list"),
        (ROW | {"chosen": True}, "field 'chosen': expected text or a list .* got true"),
        (ROW | {"chosen": []}, "field 'chosen': .* got an empty list"),
        (ROW | {"prompt": [{"role": "narrator", "content": "a"}]}, r"field 'prompt\[0\].role': expected one of"),
        (ROW | {"prompt": [{"role": "user"}]}, r"field 'prompt\[0\].content': expected text, got null"),
        (ROW | {"chosen": [assistant("a") | {"tool_calls": [1]}]}, r"field 'chosen\[0\].tool_calls\[0\]': expected"),
        (ROW | {"chosen": [user("a")]}, "field 'chosen': should end with the assistant's reply"),
        (ROW | {"prompt": HISTORY[:2]}, "field 'prompt': ends with an assistant turn"),
        (ROW | {"chosen": "\ud83d"}, "field 'chosen': holds half of a UTF-16"),
        (ROW | {"Chosen": "x"}, "the fields 'chosen' and 'Chosen' mean the same"),
        (WHOLE | {"chosen": [user("z"), assistant("y")]}, "fields 'chosen' and 'rejected': differ before their last"),
        (WHOLE | {"prompt": "other"}, "field 'prompt': is not the prompt that 'chosen' begins with"),
        ([1], "expected an object"),
        ('{"prompt": "a", "prompt": "b"}', "the field 'prompt' is there twice"),
        ('{"prompt": "cut sho', "not valid JSON"),
        pytest.param('{"a": ' * 100_000, "is nested more deeply than the limit of 32", id="very deep"),
        pytest.param(ROW | {"extra": json.loads("[" * 40 + "]" * 40)}, "is nested more deeply", id="deep"),
        pytest.param(ROW | {"extra": "z" * (9 << 20)}, "is larger than the limit of 4,194,304", id="large"),
        pytest.param(ROW | {"prompt": [user("a")] * 2001}, "field 'prompt': has 2001 messages", id="many turns"),
        (ROW | {"prompt": [user([{"type": "image_url"}])]}, "field .*: is a part of type 'image_url'"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field_or_skipped_aloud(tmp_path, capsys, row, message):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{LINE}\n\n{row if isinstance(row, str) else json.dumps(row)}\n")
    with pytest.raises(InputError, match=f"a.jsonl, line 3: {message}"):
        load(str(path))
    assert len(load(str(path), on_bad_row="skip").train) == 1
    assert "1 of 2 rows kept\n  1 skipped as bad; the first: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "a.jsonl: is empty"),
        ("a.json", b"[]", "has no rows"),
        ("a.jsonl", LINE.replace("\\u2028", "").replace("\u2028", "").encode("cp1252"), "line 1: not UTF-8 text"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16-le"), "unmarked UTF-16"),
        ("a.jsonl.gz", gzip.compress(LINE.encode())[:-9], "cannot be read"),
        ("a.json", f"[\n{LINE},\n{LINE}".encode(), "never closed"),
        ("a.json", f"[\n{LINE},\n{{oops}}]".encode(), "line 3: not valid JSON"),
        ("a.csv", b"prompt,chosen,rejected", "has no rows"),
        ("a.csv", b"prompt,chosen,rejected\na,b, and c,d", "line 2: has 4 cell.* under 3 column.* needs quotes"),
        ("a.csv", b'prompt,chosen,rejected\na,b,c\na,"b,c\na,b,c', "line 3: a quoted cell does not end"),
        ("a.csv", b"prompt,chosen,rejected,Chosen\na,b,c,d", "the column 'chosen' is there twice"),
        ("a.csv", b"prompt,chosen,rejected\n[{'role': 'user'} {'content': 'a'}],b,c", "begins like a list of messages"),
        ("a.csv", b"frage;gut;schlecht\na;b;c", "The row has 'frage', 'gut', 'schlecht'; data.columns.chosen"),
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.json", json.dumps([{"a": "z" * (9 << 20)}]).encode(), "line 1: is larger than the limit"),
        ("a.csv", b"prompt,chosen,rejected\n" + b"z" * (5 << 20), "line 2: is larger than the limit"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path / name))


def test_globs_and_lists_are_read_in_order(tmp_path):
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", [ROW | {"chosen": name}]) for name in ("b2", "b1", "a[0]")]
    assert [texts(g)[1][:2] for g in load([f"{tmp_path}/b*.jsonl", paths[2]]).train] == ["b1", "b2", "a["]


def test_long_rows_are_dropped_cut_or_refused_and_always_counted(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [ROW, ROW | {"rejected": "z " * 99}, ROW | {"prompt": "z " * 99}])
    assert len(load(path, 40).train) == 1
    assert "2 dropped as over policy.max_total_sequence_length (40); the first: " in capsys.readouterr().out
    assert max(load(path, 40, on_long_row="truncate").train[1].sequence_lengths) == 40
    assert "2 of 3 rows kept\n  1 cut to 40 tokens" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"line 2: has more tokens"):
        load(path, 40, on_long_row="error")
    with pytest.raises(InputError, match="none of its 3 rows is left"):
        load(path, 5)


def test_rows_that_teach_nothing_are_kept_but_counted(tmp_path, capsys):
    rows = [ROW | {"rejected": ROW["chosen"]}, ROW | {"prompt": ""}, ROW | {"chosen": " "}]
    assert len(load(write_jsonl(tmp_path / "a.jsonl", rows)).train) == 3
    printed = capsys.readouterr().out
    assert "1 with identical replies" in printed
    assert "1 with an empty prompt" in printed
    assert "1 with an empty reply" in printed


def test_validation_is_the_users_or_none_and_shares_no_prompt(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [ROW | {"prompt": str(n // 2)} for n in range(20)])
    assert not load(path).validation
    assert len(load(path, validation={"data_path": path}).validation) == 20
    assert "20 with a prompt that is in the training data too" in capsys.readouterr().out
    for dataset, sizes in ((load(path, validation_fraction=0.2), (16, 4)), (load(None), (96, 32))):
        assert (len(dataset.train), len(dataset.validation)) == sizes
        assert not {tuple(g.prompt) for g in dataset.train} & {tuple(g.prompt) for g in dataset.validation}


def test_batches_hold_every_row_once_an_epoch():
    in_order = [indices_of_step(step, 10, 4, shuffle=False, seed=0) for step in (1, 2, 3, 4)]
    assert in_order == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    first, second = (indices_of_step(step, 10, 10, shuffle=True, seed=0) for step in (1, 2))
    assert sorted(first) == sorted(second) == list(range(10)) != first != second
    assert indices_of_step(1, 10, 10, True, seed=0) == first != indices_of_step(1, 10, 10, True, seed=1)
