"""One set of conversations, written in every shape and container, gives the ids and masks worked out by hand."""

import csv
import gzip
import itertools
import json

import datasets
import pandas
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl_lite.batch import Group
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import TOKENIZER, assistant, chatml, load, texts, user
from tests.support.marks import slow
from tests.support.runs import write_jsonl
from tests.support.tiny import CHATML, tiny_tokenizer

SINGLE = [('Café; "why", not?\n\nNow', "1.50"), ("a\tb\n\n😀", "two\nlines, <|im_end|>")]
WORSE = "Maybe"


def ids(text):
    """A user's special-token text is marked with a ! here."""
    first, *rest = (
        TOKENIZER.encode(part, add_special_tokens=False, split_special_tokens=n % 2 == 1)
        for n, part in enumerate(text.split("!"))
    )
    return first + [token for part in rest for token in part]


def reply_ids(text):
    return ids(f"!{text}!<|im_end|>\n")


def sharegpt(*said):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(said)]


def transcript(*said):
    return "".join(f"\n\n{('Human', 'Assistant')[n % 2]}: {text}" for n, text in enumerate(said))


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]


SINGLES = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)], "id": 7},
    "content parts": lambda q, a: {"messages": [user(parts(q)), assistant(parts(a))]},
    "messages as JSON text": lambda q, a: {"messages": json.dumps([user(q), assistant(a)])},
    "loosely typed": lambda q, a: {
        " Messages": [{"Role": " User", "Content ": q}, {"Role": "ASSISTANT ", "Content ": a}]
    },
    "sharegpt": lambda q, a: {"conversations": sharegpt(q, a)},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "alpaca with input": lambda q, a: dict(
        zip(("instruction", "input"), q.split("\n\n"), strict=True), output=a, text="?"
    ),
    "prompt and completion": lambda q, a: {"prompt": q, "completion": a, "input": "for a reward"},
    "prompt and completion as messages": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "messages and response": lambda q, a: {"messages": [user(q)], "response": a},
    "input and output": lambda q, a: {"input": q, "output": a},
    "question and answer": lambda q, a: {"Question": q, "Answer": a},
}
PAIRS = {
    "explicit": lambda q, a: {"prompt": q, "chosen": a, "rejected": WORSE},
    "explicit messages": lambda q, a: {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant(WORSE)]},
    "implicit messages": lambda q, a: {"chosen": [user(q), assistant(a)], "rejected": [user(q), assistant(WORSE)]},
    "both, messages": lambda q, a: {"prompt": q, "chosen": sharegpt(q, a), "rejected": sharegpt(q, WORSE)},
    "both, text": lambda q, a: {"prompt": q, "chosen": f"{q} {a}", "rejected": f"{q} {WORSE}"},
    "implicit transcripts": lambda q, a: {"chosen": transcript(q, a), "rejected": transcript(q, WORSE)},
    "explicit transcript": lambda q, a: {
        "prompt": transcript(q) + "\n\nAssistant:",
        "chosen": f" {a}",
        "rejected": f" {WORSE}",
    },
    "both, transcripts": lambda q, a: {
        "prompt": transcript(q, ""),
        "chosen": transcript(q, a),
        "rejected": transcript(q, WORSE),
    },
    "sharegpt pairs": lambda q, a: {
        "conversations": sharegpt(q),
        "chosen": sharegpt(q, a)[1],
        "rejected": sharegpt(q, WORSE)[1],
    },
    "ranked": lambda q, a: {
        "context": [user(q)],
        "completions": [
            {"rank": rank, "completion": [assistant(text)]} for rank, text in ((2, WORSE), (0, a), (1, "?"))
        ],
    },
}


def write_table(path, rows, above="", encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(above)
        cells = [[value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows]
        csv.writer(file, **dialect).writerows([rows[0], cells[0], [], [""] * len(rows[0]), *cells[1:]])


def write_shards(path, rows):
    for number, row in enumerate(rows):
        write_jsonl(path.with_name(f"shard-{number}.jsonl"), [row])


def write_for_the_hub_loader(path, rows):
    path.mkdir()
    write_jsonl(path / "train.jsonl", rows)


CONTAINERS = {
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1), "utf-16"),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\r\n".join(map(json.dumps, rows)).encode())),
    "a.csv": write_table,
    "excel.csv": lambda path, rows: write_table(path, rows, "My data, 2026\r\n\r\n", "utf-8-sig", delimiter=";"),
    "a.tsv": lambda path, rows: write_table(path, rows, encoding="utf-16", delimiter="\t"),
    "pandas.csv.gz": lambda path, rows: pandas.DataFrame(rows).to_csv(path),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=2),
    "saved splits": lambda path, rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(path),
    "shard-*.jsonl": write_shards,
    "hub": write_for_the_hub_loader,
}


def shapes_in_containers():
    """By default, every shape as JSON, as text cells and as Arrow, and every container with flat and nested shapes."""
    for shape, container in itertools.product(SINGLES | PAIRS, CONTAINERS):
        is_default = container in ("a.jsonl", "a.csv", "a.parquet") or shape in ("messages", "alpaca", "ranked")
        yield (shape, container) if is_default else slow(shape, container)


@pytest.mark.parametrize(("shape", "container"), list(shapes_in_containers()))
def test_every_shape_in_every_container(tmp_path, shape, container):
    CONTAINERS[container](tmp_path / container, [(SINGLES | PAIRS)[shape](*row) for row in SINGLE])
    source = {"dataset_name" if container == "hub" else "data_path": str(tmp_path / container)}
    prompts, replies = [ids(chatml(("user", q))) for q, _ in SINGLE], [reply_ids(a) for _, a in SINGLE]
    expected = [Group(p, [r], [[True] * len(r)], separable=True) for p, r in zip(prompts, replies, strict=True)]
    assert list(load(None, algorithm="sft", train=source).train) == expected
    assert [(p.ids, p.answer) for p in load(None, algorithm="grpo", train=source).train] == [
        (p, a) for p, (_, a) in zip(prompts, SINGLE, strict=True)
    ]
    if shape in PAIRS:
        assert list(load(None, train=source).train) == [
            Group(g.prompt, [*g.continuations, reply_ids(WORSE)]) for g in expected
        ]


TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "developer", "content": "s"}, *TURNS]},
        {"system": "s", "conversations": sharegpt(*"abcd")},
        {"system": "s", "instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"system": "s", "prompt": TURNS[:3], "completion": "d"},
        {"system": "s", "chosen": transcript(*"abcd"), "rejected": transcript(*"abcx")},
        {"system": "s", "messages": [*TURNS, user("unanswered")]},
    ],
)
def test_several_turns_score_all_of_the_assistants_or_the_last(tmp_path, row):
    path, between = write_jsonl(tmp_path / "a.jsonl", [row]), ids(chatml(("user", "c")))
    prompt, first, last = ids(chatml(("system", "s"), ("user", "a"))), reply_ids("b"), reply_ids("d")
    mask = [True] * len(first) + [False] * len(between) + [True] * len(last)
    whole = Group(prompt, [first + between + last], [mask], separable=True)
    assert load(path, algorithm="sft", scored_turns="all").train[0] == whole
    assert (load(path, algorithm="sft").train[0] == whole) == ("prompt" not in row)
    assert load(path, algorithm="sft", last_turn_only=True).train[0] == Group(
        prompt + first + between, [last], [[True] * len(last)], separable=True
    )


def test_a_turn_of_weight_zero_is_context(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]}])
    assert texts(load(path, algorithm="sft").train[0])[1] == "d<|im_end|>\n"


@pytest.mark.parametrize("adds_bos", [True, False])
def test_plain_text_takes_no_template_and_ends_in_eos(tmp_path, adds_bos):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizer.backend_tokenizer.post_processor if adds_bos else None
    (tmp_path / "a.csv").write_text('text\n"Hello there, I guess"\nWhat is; 12\n')
    groups = load(tmp_path / "a.csv", algorithm="sft", tokenizer=tokenizer, validation_fraction=0.5)
    found = sorted(
        g.prompt + g.continuations[0]
        for g in (*groups.train, *groups.validation)
        if len(g.prompt) == 1 and all(g.masks[0])
    )
    assert found == sorted([*tokenizer.encode(text), 2] for text in ("Hello there, I guess", "What is; 12"))


def test_an_implicit_prompt_in_plain_text_ends_at_a_word(tmp_path):
    rows = [
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"q": "?", "chosen": "Yes", "rejected": "Yellow"},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert texts(load(path, on_bad_row="skip").train[0]) == ["<s>The sky is", " blue.<|im_end|>", " black.<|im_end|>"]
    with pytest.raises(InputError, match=r"line 2: field 'prompt': missing.* data.columns.prompt"):
        load(path)


WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "m.content }}", "m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
)
TOOLS, CALL = [{"name": "add"}], {"name": "add", "arguments": {"a": 1}}
OPENAI_CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "1", "function": CALL | {"arguments": '{"a": 1}'}}],
}
TOOL_ROWS = [
    {"tools": TOOLS, "messages": [user("a"), OPENAI_CALL, {"role": "tool", "content": 2}, assistant("d")]},
    {
        "tools": json.dumps(TOOLS),
        "conversations": [
            {"from": who, "value": said}
            for who, said in (("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "d"))
        ],
    },
]


@pytest.mark.parametrize("container", ["a.jsonl", "a.csv", "hub"])
@pytest.mark.parametrize("row", TOOL_ROWS, ids=["openai", "sharegpt"])
def test_tool_calls_are_scored_and_their_results_are_not(tmp_path, row, container):
    CONTAINERS[container](tmp_path / container, [row])
    source = {"dataset_name" if container == "hub" else "data_path": str(tmp_path / container)}
    (group,) = load(None, algorithm="sft", tokenizer=tiny_tokenizer(WITH_TOOLS), train=source).train
    assert texts(group)[0] == json.dumps(TOOLS) + chatml(("user", "a"))
    scored = [token for token, flag in zip(group.continuations[0], group.masks[0], strict=True) if flag]
    assert TOKENIZER.decode(scored) == f"{json.dumps(CALL)}<|im_end|>\nd<|im_end|>\n"


@pytest.mark.parametrize(
    ("row", "template", "lost"),
    [
        (TOOL_ROWS[0], CHATML, "tool_calls"),
        ({"messages": TURNS, "tools": TOOLS}, CHATML, "tools"),
        ({"messages": [user("a"), assistant("b") | {"reasoning_content": "hm"}]}, CHATML, "reasoning_content"),
        (
            {"messages": TURNS, "system": "s"},
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            "system turns",
        ),
    ],
)
def test_what_a_template_would_silently_leave_out_is_refused(tmp_path, row, template, lost):
    with pytest.raises(InputError, match=f"line 1: has {lost}, which the chat template leaves out"):
        load(write_jsonl(tmp_path / "a.jsonl", [row]), algorithm="sft", tokenizer=tiny_tokenizer(template))


def test_columns_name_any_field_and_the_rest_reach_rewards_as_they_are(tmp_path):
    row = {"Frage": "a", "prompt": "other", "input": "an id", "gold": {"value": 1.50}, "tests": [1, None, {"b": True}]}
    columns = {"prompt": "frage", "input": None, "answer": "gold.value"}
    (prompt,) = load(write_jsonl(tmp_path / "a.jsonl", [row]), algorithm="grpo", columns=columns).train
    assert (prompt.messages, prompt.answer, prompt.row) == ([user("a")], "1.5", row)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"frage": "a", "antwort": "b"}], "line 1: expected fields such as .* 'frage', 'antwort'; data.columns"),
        ([{"prompt": "a", "text": "b"}], "line 1: has no assistant turn .* data.columns.completion"),
        ([{"instruction": "a", "text": "b"}, {"instruction": "a", "output": "b"}], "line 1: field 'output': missing"),
        ([{"output": "b"}], "line 1: field 'prompt': missing"),
        ([{"messages": [assistant("b")]}], "line 1: has only a reply"),
        ([{"context": "a", "completions": [{"rank": 1, "completion": "b"}] * 2}], "same rank"),
    ],
)
def test_a_shape_that_is_not_clear_is_not_guessed(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load(write_jsonl(tmp_path / "a.jsonl", rows), algorithm="sft")


def test_a_windows_code_page_is_named_by_the_user(tmp_path):
    (tmp_path / "a.csv").write_bytes("question, answer\r\nfine, 1\r\nCafé?, 5 €\r\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"line 3: not UTF-8 text.*data.encoding=cp1252"):
        load(tmp_path / "a.csv", algorithm="sft")
    assert texts(load(tmp_path / "a.csv", algorithm="sft", encoding="cp1252").train[1]) == [
        chatml(("user", "Café?")),
        "5 €<|im_end|>\n",
    ]


def test_a_hub_datasets_split_can_be_sliced_and_a_missing_one_is_named(tmp_path):
    write_for_the_hub_loader(tmp_path / "hub", [{"text": str(n)} for n in range(9)])
    source = {"dataset_name": str(tmp_path / "hub")}
    assert [texts(g)[1][0] for g in load(None, algorithm="sft", train=source | {"split": "train[6:]"}).train] == [
        *"678"
    ]
    with pytest.raises(InputError, match=r"data.validation.dataset_name: the split 'validation' .*train"):
        load(None, algorithm="sft", train=source, validation=source)


def test_a_reply_that_is_json_stays_text_in_a_table(tmp_path):
    write_table(tmp_path / "a.csv", [{"input": "a", "output": '{"role": "admin", "value": 1.50}'}])
    assert (
        texts(load(tmp_path / "a.csv", algorithm="sft").train[0])[1] == '{"role": "admin", "value": 1.50}<|im_end|>\n'
    )


@pytest.mark.parametrize("ours", ["system", "input", "tools", "answer"])
def test_a_column_that_the_user_names_must_exist(tmp_path, ours):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    with pytest.raises(InputError, match=f"line 1: field 'typo': missing .* data.columns.{ours}"):
        load(path, algorithm="grpo", columns={ours: "typo"})
