"""Whole runs, in process."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from nemo_rl_lite.cli import main
from tests.support.data import assistant, user
from tests.support.oracle import stock_model, stock_sft_loss
from tests.support.runs import read_metrics, write_jsonl
from tests.support.tiny import tiny_tokenizer

LOCAL = ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]
CONVERSATIONS = [
    [user(f"What is {n} + 7?"), assistant("The answer is 19." * (1 + n % 2))] * (1 + n % 3) for n in range(7)
]


@pytest.mark.parametrize("family", ["llama", "bamba"])
def test_a_run_follows_a_plain_transformers_loop(tiny_model, tmp_path, family):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    settings = [f"policy.model_name={tiny_model(family)}", f"output_dir={tmp_path}/run", "data.shuffle=false"]
    settings += [
        f"data.train.data_path={path}",
        f"data.validation.data_path={path}",
        "policy.train_global_batch_size=3",
    ]
    assert (
        main(
            ["sft", *LOCAL, *settings, "policy.sequence_packing.train_mb_tokens=100", "policy.optimizer.kwargs.lr=1e-3"]
        )
        == 0
    )
    _, *records = read_metrics(tmp_path / "run")

    model = stock_model(tiny_model(family))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for record, start in zip(records, (0, 3, 6), strict=True):
        loss = stock_sft_loss(model, tiny_tokenizer(), CONVERSATIONS[start : start + 3])
        loss.backward()
        assert record["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert record["train/grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
    loss = stock_sft_loss(model, tiny_tokenizer(), CONVERSATIONS).item()
    assert [records[-1][f"validation/{name}"] for name in ("loss", "perplexity", "num_valid_samples")] == pytest.approx(
        [loss, math.exp(loss), 7], rel=1e-4
    )


def test_a_base_model_goes_through_sft_dpo_and_grpo(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer(None).save_pretrained("bare")
    first = [
        f"policy.model_name={tiny_model('llama')}",
        "policy.tokenizer.name=bare",
        "policy.optimizer.kwargs.lr=1e-2",
    ]
    assert main(["sft", *LOCAL, *first, "output_dir=sft"]) == 0
    assert main(["dpo", *LOCAL, "policy.model_name=sft/model", "output_dir=dpo", "dpo.max_num_steps=2"]) == 0
    assert main(["grpo", *LOCAL, "policy.model_name=dpo/model", "output_dir=grpo", "grpo.max_num_steps=1"]) == 0
    assert capsys.readouterr().out.count("as the tokenizer has none") == 1
    sft, dpo = read_metrics(Path("sft")), read_metrics(Path("dpo"))
    assert dpo[0]["validation/sft_loss"] * 32 == pytest.approx(
        sft[-1]["validation/loss"] * sft[-1]["validation/num_scored_tokens"], rel=0.01
    )
    assert sft[-1]["validation/loss"] < sft[0]["validation/loss"] / 2
    assert AutoTokenizer.from_pretrained("grpo/model").apply_chat_template([user("a")], tokenize=False) == "<s>User: a"
