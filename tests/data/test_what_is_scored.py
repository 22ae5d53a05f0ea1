"""Rows and turns that say what is to be learned from them."""

import itertools

import pytest

from nemo_rl_lite.data import notes
from nemo_rl_lite.utils.errors import InputError
from tests.support.data import TOKENIZER, assistant, load, texts, user
from tests.support.runs import write_jsonl

END = "<|im_end|>\n"
KIND = {"messages": [user("Hello"), assistant("Hi")]}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, algorithm="sft", **settings: load(
        write_jsonl(tmp_path / "a.jsonl", rows), 200, algorithm, **settings
    )


def scored(dataset):
    return [
        TOKENIZER.decode(list(itertools.compress(group.continuations[0], group.masks[0]))) for group in dataset.train
    ]


@pytest.mark.parametrize("flag", ["weight", "loss", "loss_mask", "loss_weight", "train", "Loss"])
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, 1.0), ("false", None)])
def test_a_flagged_turn_is_context_and_is_counted(read, flag, off, on):
    turns = [user("Hello"), assistant("Go away.") | {flag: off}, user("Be kind"), assistant("Sorry.") | {flag: on}]
    dataset = read({"messages": turns}, {"messages": turns[:2]})
    assert scored(dataset) == [f"Sorry.{END}"]
    assert dataset.note_counts == {notes.TURN_MASKED: 1, notes.ALL_MASKED: 1}


@pytest.mark.parametrize("value", [0.5, [0, 1], "sometimes"])
def test_a_flag_that_is_neither_is_refused(read, value):
    with pytest.raises(InputError, match=r"messages\[1\]\.loss_weight"):
        read({"messages": [user("a"), assistant("b") | {"loss_weight": value}]})


@pytest.mark.parametrize(("no", "yes"), [(False, True), (0, 1), ("FALSE", "TRUE")])
def test_an_example_labelled_false_is_left_out_and_counted(read, no, yes):
    rows = {"messages": [user("Hello"), assistant("Go away.")], "label": no}, KIND | {"label": yes}, KIND
    dataset = read(*rows)
    assert scored(dataset) == [f"Hi{END}"] * 2
    assert dataset.note_counts == {notes.LABELLED_FALSE: 1}
    assert len(read(*rows, columns={"label": None}).train) == 3


def test_a_label_that_names_a_class_leaves_nothing_out(read):
    assert len(read(*[KIND | {"label": label} for label in range(3)]).train) == 3
    assert len(read(*[{"text": "Hello there", "label": label} for label in range(2)]).train) == 2


def test_turns_in_a_prompt_column_are_context_unless_all_is_asked_for(read):
    row = {"prompt": [user("2*3?"), assistant("It is 5."), user("No, again.")], "completion": "6"}
    assert scored(read(row)) == [f"6{END}"]
    assert scored(read(row, scored_turns="all")) == [f"It is 5.{END}6{END}"]
    row["completion"] = [assistant("6"), user("Sure?"), assistant("Yes")]
    assert scored(read(row)) == [f"6{END}Yes{END}"]


@pytest.mark.parametrize(
    "row",
    [
        KIND | {"images": ["cat.png"]},
        KIND | {"Audio": {"path": "a.wav"}},
        {"messages": [user("a") | {"images": ["x"]}, assistant("b")]},
    ],
)
def test_media_that_is_left_out_is_counted(read, row):
    assert read(row, KIND | {"images": []}).note_counts == {notes.MEDIA_LEFT_OUT: 1}


@pytest.mark.parametrize("path", ["instances.0.output", "instances[0].output", "Instances.-1.output"])
def test_columns_reach_into_lists(read, path):
    row = {"instruction": "Name a port", "instances": [{"input": "", "output": "Brest"}]}
    assert scored(read(row, columns={"completion": path})) == [f"Brest{END}"]
    with pytest.raises(InputError, match=r"instances\.1\.output"):
        read(row, columns={"completion": "instances.1.output"})


def test_an_answer_in_a_list_is_read_if_it_is_the_only_one(read):
    row = {"question": "What is 2+2?", "solution": ["Two and two make four."], "final_answer": ["4"]}
    assert read(row, algorithm="grpo").train[0].answer == "4"
    row["final_answer"].append("four")
    with pytest.raises(InputError, match=r"final_answer\.0"):
        read(row, algorithm="grpo")
    assert read(row, algorithm="grpo", columns={"answer": "final_answer.1"}).train[0].answer == "four"


def test_a_text_part_may_call_its_text_value(read):
    row = {"messages": [user([{"type": "text", "value": "Hello"}]), assistant([{"type": "text", "value": "Hi"}])]}
    assert texts(read(row).train[0]) == texts(read(KIND).train[0])
