import subprocess
import sys

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.utils.redaction import redacted
from tests.support.resuming import overrides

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
