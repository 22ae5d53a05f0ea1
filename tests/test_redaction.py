import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.redaction import excerpt, redacted
from tests.support.data import load
from tests.support.resuming import overrides
from tests.support.runs import write_jsonl

HUB_TOKEN = "hf_" + "a1" * 17


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"use {HUB_TOKEN}.", "use <secret>."),
        ("https://me:hunter2@example.org/a", "https://me:<secret>@example.org/a"),
        ("a.jsonl?X-Amz-Signature=abc&b=1", "a.jsonl?X-Amz-Signature=<secret>&b=1"),
        ({"api_key": "abc", "eos_token": "</s>", "n": [1]}, {"api_key": "<secret>", "eos_token": "</s>", "n": [1]}),
        ("sk-learn-is-a-library-for-machine-learning, task-12345678901234567890123456789012", None),
    ],
)
def test_secrets_go_and_other_text_stays(text, left):
    assert redacted(text) == (left or text)


def test_a_run_prints_and_stores_no_secret_and_its_config_still_loads(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", own := "correct-horse")
    folder, kwargs = tmp_path / "run", "policy.tokenizer.chat_template_kwargs"
    settings = ["data.system_prompt='Use ${oc.env:JUDGE_API_KEY}'", f"{kwargs}.hub={HUB_TOKEN}", "grpo.max_num_steps=2"]
    settings += ["logger.wandb_enabled=true", "logger.tensorboard_enabled=true", "grpo.async_grpo.enabled=true"]
    command = [
        sys.executable,
        "-m",
        "nemo_rl_lite.cli",
        "grpo",
        *overrides("grpo", tiny_model("llama"), folder, *settings),
    ]
    done = subprocess.run(command, capture_output=True, check=True)
    contents = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert b"Use <secret:JUDGE_API_KEY>" in contents["samples.jsonl"]
    contents["printed"] = done.stdout + done.stderr
    assert [name for name, data in contents.items() if own.encode() in data or HUB_TOKEN.encode() in data] == []
    assert rl.load_config("grpo", file=folder / "config.yaml").data.system_prompt == f"Use {own}"


@pytest.mark.parametrize("secret", ["Zq7" * 30, "Zq7\\Zq7'Zq7\nZq7.", "7" * 90])
def test_a_secret_is_redacted_before_it_is_cut_or_quoted(monkeypatch, secret):
    monkeypatch.setenv("MY_TOKEN", secret)
    assert excerpt(f"use {secret}") == "'use <secret:MY_TOKEN>'"
    assert "<secret:MY_TOKEN>" in excerpt({secret: 1})
    assert summarize(ValueError(f"bad {secret}")) == "bad <secret:MY_TOKEN>"
    assert redacted(repr(f'"{secret}"')) == """'"<secret:MY_TOKEN>"'"""
    assert redacted(json.dumps(secret)) == '"<secret:MY_TOKEN>"'
    assert excerpt("a " * 25 + HUB_TOKEN).endswith("a <secret>'")


def test_a_secret_that_was_parsed_as_a_number_is_redacted(monkeypatch):
    monkeypatch.setenv("PIN_SECRET", "04815162342")
    monkeypatch.setenv("NULL_SECRET", "00000001")
    mark = "<secret:PIN_SECRET>"
    assert redacted([4815162342, 4815162342.0, 4815162343, 1, True]) == [mark, mark, 4815162343, 1, True]
    assert redacted({"api_key": 1234, "keeps_secret": 1.0}) == {"api_key": "<secret>", "keeps_secret": 1.0}


def test_a_bad_rows_message_holds_no_part_of_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "Zq7" * 30)
    for row in ({"Zq7" * 30: 1}, {"messages": [{"role": "Zq7" * 30, "content": "a"}]}):
        with pytest.raises(InputError, match="<secret:MY_TOKEN>") as refusal:
            load(write_jsonl(tmp_path / "a.jsonl", [row]), algorithm="sft")
        assert "zq7" not in str(refusal.value).lower()


def test_no_message_cuts_a_value_but_through_excerpt():
    cut = re.compile(r"![rsa]:\.\d+\}|\[:\d+\]![rsa]\}")
    files = Path(rl.__file__).parent.rglob("*.py")
    assert [path.name for path in files if cut.search(path.read_text())] == []


@pytest.mark.parametrize("word", ["validation", "bfloat16", "transformers", "assistant"])
def test_one_of_our_own_words_in_a_key_variable_is_no_secret(monkeypatch, word):
    monkeypatch.setenv("SORT_KEY", word)
    monkeypatch.setenv("JUDGE_KEY", "correct" + "horse")
    assert redacted(f"{word}/loss correcthorse") == f"{word}/loss <secret:JUDGE_KEY>"


def test_a_run_whose_stored_choices_were_redacted_gets_a_report(unbroken, tmp_path):
    folder = shutil.copytree(unbroken("sft"), tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((folder / "run.json").read_text())
    record["settings"]["policy"]["precision"] = "<secret:CACHE_KEY>-mixed"
    record["settings"]["sft"]["seed"] = "<secret:PIN_SECRET>"
    (folder / "run.json").write_text(json.dumps(record))
    page = rl.write_report([folder], tmp_path / "a.html").read_text()
    assert "Every check of the numerics passed." in page
    assert "&lt;secret:CACHE_KEY&gt;-mixed" in page
