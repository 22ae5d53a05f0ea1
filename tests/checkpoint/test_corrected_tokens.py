"""Runs stored before `tokens_version`, whose examples this version may tokenize otherwise."""

import json

import pytest

from nemo_rl_lite.utils.errors import InputError
from tests.support.data import assistant, user
from tests.support.resuming import run
from tests.support.runs import read_metrics, write_jsonl

PLAIN = [{"prompt": f"What is {n} + 7?", "completion": "19"} for n in range(6)]
CORRECTED = [{"prompt": [user(f"{n}*3?"), assistant("It is 5."), user("No.")], "completion": "6"} for n in range(6)]


@pytest.fixture
def start(tiny_model, tmp_path):
    def run_on(rows, steps, *overrides):
        data = f"data.train.data_path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
        return run("sft", tiny_model("llama"), tmp_path / "run", data, f"sft.max_num_steps={steps}", *overrides)

    return run_on


@pytest.fixture
def as_released(monkeypatch):
    """Makes the next run store a record without `tokens_version`."""
    from nemo_rl_lite.runner import resume

    def once(job, new_record=resume._new_record):
        monkeypatch.undo()
        return {key: value for key, value in new_record(job).items() if key != "tokens_version"}

    monkeypatch.setattr(resume, "_new_record", once)


@pytest.mark.usefixtures("as_released")
def test_it_resumes_and_says_which_rows_changed(start, capsys):
    start(CORRECTED, 1, "sft.scored_turns=all")
    start(CORRECTED, 1)  # finished, and no setting counts as changed
    folder = start(CORRECTED, 2)
    assert "6 row(s) with assistant turns in the prompt" in capsys.readouterr().out
    before, after = (record["train/num_scored_tokens"] for record in read_metrics(folder) if record["step"])
    assert after < before
    assert "tokens_version" in json.loads((folder / "run.json").read_text())


@pytest.mark.usefixtures("as_released")
def test_an_edited_file_is_still_refused_where_no_correction_explains_it(start):
    start(PLAIN, 1, "sft.scored_turns=all")
    with pytest.raises(InputError, match="training data"):
        start(PLAIN[::-1], 2)


def test_a_run_of_this_version_is_given_no_such_allowance(start):
    start(CORRECTED, 1, "sft.scored_turns=all")
    with pytest.raises(InputError, match=r"sft\.scored_turns all -> auto"):
        start(CORRECTED, 2)
