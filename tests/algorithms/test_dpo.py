"""Whole runs, in process."""

import json
import math
import subprocess
import sys
from collections import Counter

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl_lite.algorithms.dpo import algorithm as dpo
from nemo_rl_lite.batch import Group
from nemo_rl_lite.loss import LossOutput
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.observed_dtypes import ROLES
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.support.oracle import stock_dpo_loss, stock_model
from tests.support.runs import DPO_LOSS, PRECISIONS, load_policy, local_config, read_metrics, trained, write_jsonl
from tests.support.tiny import CHATML, random_pairs, tiny_tokenizer

ROWS = [{"prompt": f"What is {n} + 7?", "chosen": f"The answer is {n + 7}.", "rejected": "Maybe" * n} for n in range(7)]


def test_a_run_follows_a_plain_transformers_loop(tiny_model, tmp_path):
    folder, path = tiny_model("llama"), write_jsonl(tmp_path / "rows.jsonl", ROWS)
    data = {"train": {"data_path": path}, "validation": {"data_path": path}, "shuffle": False}
    policy = {
        "train_global_batch_size": 3,
        "sequence_packing": {"train_mb_tokens": 100},
        "scheduler": {"name": "linear"},
    }
    schedule = {"max_num_steps": 5, "max_num_epochs": 2, "val_period": 2}
    records = read_metrics(trained(local_config(folder, tmp_path / "run", dpo=schedule, policy=policy, data=data)))

    tokenizer, groups = tiny_tokenizer(), []
    for row in ROWS:
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
        sides = [[*turns, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")]
        groups.append(Group(prompt, [tokenizer.apply_chat_template(side).input_ids[len(prompt) :] for side in sides]))
    model, reference = stock_model(folder), stock_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=5)
    for record, start in zip(records[1:], (0, 3, 6, 0, 3), strict=True):
        loss = stock_dpo_loss(model, reference, groups[start : start + 3])
        loss.backward()
        assert record["train/loss"] == pytest.approx(loss.item(), abs=2e-5)
        assert record["train/grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-3
        )
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    assert [record["step"] for record in records if "validation/loss" in record] == [0, 2, 4, 5]
    assert records[-1]["validation/num_valid_samples"] == 7
    assert records[-1]["validation/loss"] == pytest.approx(stock_dpo_loss(model, reference, groups).item(), abs=2e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_same_command_gives_the_same_bits_and_a_model_that_loads(tiny_model, tmp_path, precision):
    policy = {"precision": precision, "tokenizer": {"chat_template": "{{ bos_token }}" + CHATML}}
    runs = [trained(local_config(tiny_model("llama"), tmp_path / name, policy=policy)) for name in "ab"]
    first, second = (
        [{k: v for k, v in r.items() if k[:4] in ("trai", "vali")} for r in read_metrics(run)] for run in runs
    )
    assert first == second
    assert len({(run / "model/model.safetensors").read_bytes() for run in runs}) == 1

    model, report = AutoModelForCausalLM.from_pretrained(runs[0] / "model", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == (torch.bfloat16 if precision == "bfloat16" else torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.config.architectures, model.config.attention_dropout) == (["LlamaForCausalLM"], 0.5)
    assert AutoTokenizer.from_pretrained(runs[0] / "model").chat_template == policy["tokenizer"]["chat_template"]
    card = yaml.safe_load((runs[0] / "model/README.md").read_text().split("```")[1].removeprefix("yaml"))
    assert (card["parent"], card["settings"]["policy"]["precision"]) == (tiny_model("llama"), precision)


@pytest.mark.parametrize("family", ["mixtral", "bamba", "gpt2", "gemma3"])
def test_the_export_of_an_unchanged_model_gives_the_same_logits(tiny_model, tmp_path, family):
    run = trained(local_config(tiny_model(family), tmp_path, policy={"optimizer": {"kwargs": {"lr": 0}}}))
    ids = torch.arange(3, 30)[None]
    assert torch.equal(stock_model(run / "model")(ids).logits, stock_model(tiny_model(family))(ids).logits)


def test_metrics_have_their_names(tiny_model, tmp_path):
    start, first, _ = read_metrics(trained(local_config(tiny_model("llama"), tmp_path)))
    names = {"loss", "preference_loss", "sft_loss", "accuracy", "num_valid_samples", "ref_logprob_max_abs_diff"}
    names |= {"rewards_chosen_mean", "rewards_rejected_mean"}
    assert set(start) == {"step", *(f"validation/{name}" for name in names)}
    assert set(first) == {
        *("step", "timing/train/total_step_time", "performance/tokens_per_sec", "performance/peak_memory_mib"),
        *(f"timing/train/{name}" for name in ("packing", "reference_forward", "forward", "backward", "optimizer")),
        *("performance/model_tflops", "performance/utilization"),
        *(f"train/{name}" for name in names | {"grad_norm", "lr", "unchanged_weight_fraction"}),
        *(f"precision/{part}/{role}_bits" for part in ("layers", "embeddings") for role in ROLES),
    }


def poisoned(*arguments):
    output = DPO_LOSS(arguments[-1])
    return LossOutput(output.loss * math.nan, output.sums, output.maxima)


def test_a_non_finite_step_changes_no_state(local_group, tiny_model):
    def weights_after(*losses):
        policy = load_policy(local_group, tiny_model("llama"), "bfloat16")
        for loss_fn in losses:
            policy.forward_backward(random_pairs(3), loss_fn)
            assert math.isfinite(policy.step(1e-2).grad_norm) == (loss_fn is DPO_LOSS)
        return torch.cat([p.to_local().float().flatten() for p in local_group.worker.models["policy"].lm.parameters()])

    assert torch.equal(weights_after(DPO_LOSS, poisoned, DPO_LOSS), weights_after(DPO_LOSS, DPO_LOSS))


def test_non_finite_steps_are_reported_and_then_stop_the_run(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dpo, "dpo_loss", poisoned)
    with pytest.raises(RunError, match="3 step"):
        trained(local_config(tiny_model("llama"), tmp_path, dpo={"max_num_steps": 9}))
    assert "Step 1 was skipped" in capsys.readouterr().out
    assert [record["train/loss"] for record in read_metrics(tmp_path)[1:]] == [None] * 3


def test_an_earlier_run_is_never_overwritten(tiny_model, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("kept")
    with pytest.raises(InputError, match=r"already holds metrics\.jsonl"):
        trained(local_config(tiny_model("llama"), tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("metrics.jsonl", "kept")]


def test_rows_past_a_models_last_position_are_dropped(tiny_model, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [ROWS[1], ROWS[1] | {"chosen": "z " * 99}])
    trained(local_config(tiny_model("gpt2"), tmp_path / "run", data={"train": {"data_path": path}}))
    assert "1 dropped as over policy.max_total_sequence_length (96)" in capsys.readouterr().out


def test_the_local_launcher_needs_no_ray_hydra_or_wandb(tiny_model, tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'hydra', 'omegaconf', 'wandb', 'datasets', 'vllm']))\n"
        "from nemo_rl_lite import run as trained; from nemo_rl_lite.algorithms.dpo.config import DPOConfig\n"
        "trained(DPOConfig.model_validate_json(sys.argv[1]))"
    )
    config = json.dumps(local_config(tiny_model("llama"), tmp_path).model_dump())
    subprocess.run([sys.executable, "-c", program, config], check=True)
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_kind_of_reference_is_exact_and_gives_the_same_run(tiny_model, tmp_path, monkeypatch, precision):
    path, forward, calls, runs = (
        write_jsonl(tmp_path / "rows.jsonl", ROWS + ROWS[:2]),
        LogprobModel.forward,
        Counter(),
        {},
    )
    data = {"train": {"data_path": path}, "validation": {"data_path": path}}
    policy = {"precision": precision, "train_global_batch_size": 5, "sequence_packing": {"train_mb_tokens": 120}}
    for kind in ("resident", "offloaded", "precomputed"):

        def counted(lm, *arguments, kind=kind):
            calls.update([(kind, id(lm))] if lm.dims else [])  # the one that was probed has none
            return forward(lm, *arguments)

        monkeypatch.setattr(LogprobModel, "forward", counted)
        schedule = {"reference": kind, "max_num_steps": None, "max_num_epochs": 3}
        start, *steps = read_metrics(
            trained(local_config(tiny_model("llama"), tmp_path / kind, dpo=schedule, policy=policy, data=data))
        )
        assert start["validation/ref_logprob_max_abs_diff"] == steps[0]["train/ref_logprob_max_abs_diff"] == 0
        runs[kind] = [record["train/loss"] for record in steps]
    assert (
        runs["offloaded"]
        == runs["resident"]
        == pytest.approx(runs["precomputed"], rel=1e-5 if precision == "float32" else 2e-2)
    )
    forwards = {kind: [count for (name, _), count in calls.items() if name == kind] for kind in runs}
    assert [len(counts) for counts in forwards.values()] == [2, 2, 1]  # models
    assert sum(forwards["precomputed"]) < 0.8 * sum(forwards["resident"])


@pytest.mark.parametrize("loss_type", ["simpo", "orpo"])
def test_a_loss_without_a_reference_trains(tiny_model, tmp_path, loss_type):
    first, *_, last = read_metrics(trained(local_config(tiny_model("llama"), tmp_path, dpo={"loss_type": loss_type})))
    assert last["validation/loss"] < first["validation/loss"]
    assert "train/ref_logprob_max_abs_diff" not in last
