"""`export`, early stopping, `eval` and `chat`: getting a run's model out, and using it."""

import io
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.saved_model import export_checkpoint
from nemo_rl_lite.runner import saving
from tests.support.experts import expert_mesh
from tests.support.layouts import mesh
from tests.support.multimodal import save_tiny_wrapper
from tests.support.oracle import stock_model
from tests.support.resuming import ROWS, assert_same_run, overrides, run, save, saved_steps
from tests.support.runs import DPO_LOSS, load_policy, read_metrics, write_jsonl
from tests.support.tiny import random_pairs

LORA = "policy.dtensor_cfg.lora_cfg"
LOCAL = "cluster.launcher=local"
SCORES = {0: 5, 1: 4, 2: 1, 3: 2, 4: 1, 5: 3, 6: 0, 7: 9, 8: 9, 9: 9}


def assert_same_tensors(got, want):
    got, want = load_file(got), load_file(want)
    assert got.keys() == want.keys()
    assert [
        name for name in want if got[name].dtype != want[name].dtype or not torch.equal(got[name], want[name])
    ] == []


def export(folder, output, *flags):
    assert main(["export", str(folder), "-o", str(output), *flags]) == 0
    return output


@pytest.mark.parametrize(
    ("algorithm", "family", "settings"),
    [
        ("sft", "llama", ["precision=bfloat16", "policy.tokenizer.add_tokens=[zebra]"]),
        ("sft", "wordy llama", [f"{LORA}.enabled=true", f"{LORA}.modules_to_save=[embed_tokens,norm]"]),
        ("dpo", "qwen3 moe", [f"{LORA}.enabled=true", f"{LORA}.target_experts=true"]),
        ("dpo", "mixtral", ["policy.frozen_modules=[layers.0]", "policy.optimizer.name=muon", "precision=bfloat16"]),
        ("rm", "llama", []),
        ("rm", "qwen3", [f"{LORA}.enabled=true"]),
        ("sft", "multimodal", ["precision=bfloat16"]),
    ],
)
def test_the_last_checkpoint_exports_as_the_runs_own_model(tiny_model, tmp_path, algorithm, family, settings):
    if family == "multimodal":
        save_tiny_wrapper("qwen3.5", model := tmp_path / "original")
    else:
        model = tiny_model(family)
    folder = run(algorithm, model, tmp_path / "run", f"{algorithm}.max_num_steps=2", *settings)
    exported = export(folder, tmp_path / "out")
    assert_same_tensors(exported / "model.safetensors", folder / "model/model.safetensors")
    names = {path.name for path in (folder / "model").iterdir()}
    assert {path.name for path in exported.iterdir()} - {"adapter"} == names
    for name in names - {"model.safetensors"}:
        assert (exported / name).read_text() == (folder / "model" / name).read_text()
    if (folder / "adapter").exists():
        assert_same_tensors(*(own / "adapter/adapter_model.safetensors" for own in (exported, folder)))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("qwen3", mesh(tp=2)), ("llama", mesh(cp=2)), ("qwen3 moe", expert_mesh(2))],
    ids=["dp", "tp", "cp", "ep"],
)
def test_a_checkpoint_of_any_layout_exports_in_one_process(two_workers, tiny_model, tmp_path, family, layout):
    policy = load_policy(two_workers, tiny_model(family), "bfloat16", mesh=layout)
    policy.forward_backward(random_pairs(4), DPO_LOSS)
    policy.step(1e-2)
    policy.export(tmp_path / "want")
    config = PolicyConfig(model_name=tiny_model(family), precision="bfloat16", dtensor_cfg=layout)
    export_checkpoint(config, save(policy, tmp_path / "saved"), None, (), tmp_path / "got")
    assert_same_tensors(tmp_path / "got/model.safetensors", tmp_path / "want/model.safetensors")


def scripted(tiny_model, folder, *settings):
    """A run whose best steps are known."""
    ranked = "checkpointing.metric_name=validation/error", "sft.val_period=1"
    config = rl.load_config("sft", *overrides("sft", tiny_model("llama"), folder, *ranked, *settings))
    return rl.run(config, callbacks=[lambda step, _: {"validation/error": SCORES[step]}])


def test_the_best_step_is_named_and_exports_in_any_dtype_from_any_folder(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model("llama"), "base")
    folder = scripted(tiny_model, tmp_path / "run", "checkpointing.save_period=1", "policy.model_name=base").output_dir
    assert "best: step 6 (validation/error 0.0000), but model/ holds step 9; `nemo" in capsys.readouterr().out
    monkeypatch.chdir(folder)
    saved = load_file(folder / "checkpoints/step_6/rank_0.safetensors")
    for dtype in ("float32", "bfloat16", "float16"):
        model = stock_model(export(folder, tmp_path / dtype, "--step", "best", "--dtype", dtype), "auto")
        assert all(torch.equal(p, saved[f"weight/{n}"].to(getattr(torch, dtype))) for n, p in model.named_parameters())
    by_path = export(folder / "checkpoints/step_6", tmp_path / "by path")
    assert_same_tensors(by_path / "model.safetensors", tmp_path / "float32/model.safetensors")

    (folder / "checkpoints/step_9/rank_0.safetensors").write_bytes(b"damaged")
    for words, message in [
        ([folder, "-o", "new", "--step", "3"], "only of the steps 4, 6, 9"),
        ([folder, "-o", "new"], "step_9 is damaged"),
        ([folder, "-o", by_path], "never overwritten"),
        ([folder / "model", "-o", "new"], "is no run's output_dir"),
    ]:
        assert main(["export", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
    (tmp_path / "base/config.json").write_text("{}")
    assert main(["export", str(folder), "-o", "new", "--step", "6"]) == 2
    assert "is gone or has changed" in capsys.readouterr().err
    assert not (folder / "new").exists()


def test_early_stopping_ends_with_the_best_model_and_more_patience_extends_it(tiny_model, tmp_path, capsys):
    folder = tmp_path / "run"
    assert max(scripted(tiny_model, folder, "sft.early_stopping_patience=3").history) == 5  # a tie is no new best
    assert "best: step 2 (validation/error 1.0000), which model/ holds" in capsys.readouterr().out
    short = scripted(tiny_model, tmp_path / "short", "sft.max_num_steps=2")
    assert_same_tensors(folder / "model/model.safetensors", short.model_dir / "model.safetensors")
    assert max(scripted(tiny_model, folder, "sft.early_stopping_patience=3").history) == 5
    assert "stopped early, at step 5" in capsys.readouterr().out
    for own in (folder, tmp_path / "whole"):
        scripted(tiny_model, own, "sft.early_stopping_patience=9")
    assert_same_run(folder, tmp_path / "whole")


def test_early_stopping_needs_validation(tiny_model, tmp_path):
    with pytest.raises(rl.InputError, match="early_stopping_patience needs validation data"):
        run("sft", tiny_model("llama"), tmp_path / "run", "sft.early_stopping_patience=1", "sft.val_period=0")


def test_long_steps_are_saved_by_the_clock(unbroken, tiny_model, tmp_path, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def __call__(self, step, metrics):
            self.now = step * 8 * 60

    monkeypatch.setattr(saving, "time", clock := Clock())
    settings = overrides("sft", tiny_model("llama"), tmp_path / "run", "checkpointing.keep_top_k=null")
    folder = rl.run(rl.load_config("sft", *settings), callbacks=[clock]).output_dir
    assert saved_steps(folder) == ["step_4", "step_8", "step_9"]
    assert_same_run(folder, unbroken("sft"))


def test_eval_takes_the_runs_settings_from_any_folder(tiny_model, tmp_path, monkeypatch, capsys):
    def evaluated(*words):
        assert main(["eval", *words, LOCAL]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["validation/loss"]

    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model("llama"), "base")
    write_jsonl(tmp_path / "held.jsonl", ROWS[3:])
    settings = "policy.model_name=base", "data.validation.data_path=held.jsonl", "data.system_prompt=Hello"
    folder = run("dpo", "", tmp_path / "run", *settings, "dpo.reference_policy_kl_penalty=0.5", "dpo.max_num_steps=2")
    want = pytest.approx(read_metrics(folder)[-1]["validation/loss"], rel=1e-6)
    monkeypatch.chdir(folder / "checkpoints")
    assert evaluated("..") == want
    assert evaluated("dpo", "policy.model_name=../model") == want
    assert rl.evaluate(rl.load_config("dpo", "policy.model_name=../model", LOCAL))["validation/loss"] == want
    assert evaluated("..", "dpo.reference_policy_kl_penalty=0.1") != want  # the default, but asked for


def test_a_run_a_checkpoint_or_an_adapter_in_place_of_a_model_says_what_to_do(tiny_model, tmp_path, capsys):
    folder = run("sft", tiny_model("llama"), tmp_path / "run", f"{LORA}.enabled=true", "sft.max_num_steps=1")
    for name, advice in [
        (folder, f"Its model is {folder / 'model'}"),
        (folder / "checkpoints/step_1", f"`nemo-rl-lite export {folder / 'checkpoints/step_1'} -o DIR`"),
        (folder / "adapter", f"policy.model_name={tiny_model('llama')} {LORA}.adapter={folder / 'adapter'}"),
    ]:
        assert main(["sft", LOCAL, f"policy.model_name={name}"]) == 2
        assert advice in capsys.readouterr().err


def test_chat_gives_the_stock_models_replies_under_the_runs_template(tiny_model, tmp_path, monkeypatch, capsys):
    settings = "policy.tokenizer.chat_template=plain", "data.system_prompt=Maybe", "policy.optimizer.kwargs.lr=2e-2"
    folder = run("sft", tiny_model("llama"), tmp_path / "run", *settings, "sft.max_num_epochs=8")
    model, tokenizer = stock_model(folder / "model"), AutoTokenizer.from_pretrained(folder / "model")
    messages, replies = [{"role": "system", "content": "Maybe"}], []
    for line in ("What is 2 + 7?", "Hello"):
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = model.generate(ids, max_new_tokens=40, do_sample=False, repetition_penalty=1.0)[0, ids.shape[1] :]
        assert reply[-1] == tokenizer.eos_token_id
        replies.append(tokenizer.decode(reply[:-1]))
        messages.append({"role": "assistant", "content": replies[-1]})
    monkeypatch.setattr("sys.stdin", io.StringIO("What is 2 + 7?\n\nHello\n/reset\nWhat is 2 + 7?\n"))
    assert main(["chat", str(folder)]) == 0
    assert capsys.readouterr().out.partition("Ctrl-D ends\n")[2].splitlines() == [*replies, replies[0]]
