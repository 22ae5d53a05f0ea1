"""LoRA, against peft on a stock model."""

import re

import peft
import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.cli import main
from nemo_rl_lite.utils.errors import InputError
from tests.support.oracle import assert_gradients_close, stock_dpo_loss, stock_model
from tests.support.runs import (
    DPO_LOSS,
    PRECISIONS,
    assert_exact_first_step,
    grpo_config,
    load_policy,
    local_config,
    read_metrics,
    trained,
)
from tests.support.sampling import NOT_EXACT
from tests.support.tiny import random_pairs

LORA, KEY = {"enabled": True, "dim": 4, "alpha": 12}, "policy.dtensor_cfg.lora_cfg"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_reference_is_the_base_model_to_the_bit_with_no_second_copy(local_group, tiny_model, family, precision):
    assert_exact_first_step(load_policy(local_group, tiny_model(family), precision, checkpointing=True, lora=LORA))
    assert local_group.worker.models["reference"].lm is local_group.worker.models["policy"].lm


@pytest.mark.slow
def test_it_is_exact_when_compiled(local_group, tiny_model):
    lora = LORA | {"target_modules": ["v_proj", "down_proj"]}
    assert_exact_first_step(load_policy(local_group, tiny_model("llama"), "bfloat16-mixed", lora=lora, compile=True))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "falcon", "phimoe"])
def test_the_adapter_and_the_merged_model_are_what_was_trained(local_group, tiny_model, tmp_path, family):
    groups, policy = random_pairs(5), load_policy(local_group, tiny_model(family), lora=LORA)
    for _ in range(2):
        policy.forward_backward(groups, DPO_LOSS)
        policy.step(3e-3)
    policy.export(tmp_path)
    ours = policy.forward_backward(groups, DPO_LOSS).metrics["loss"]

    adapted = peft.PeftModel.from_pretrained(
        stock_model(tiny_model(family)), tmp_path / "adapter", is_trainable=True
    ).eval()
    loss = stock_dpo_loss(adapted, stock_model(tiny_model(family)), groups)
    loss.backward()
    assert 0.65 > ours == pytest.approx(loss.item(), abs=1e-5)
    got = {
        n: p.grad.full_tensor()
        for n, p in local_group.worker.models["policy"].lm.model.named_parameters()
        if p.grad is not None
    }
    assert_gradients_close(got, {n: p.grad for n, p in adapted.base_model.model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(stock_model(tmp_path).state_dict(), adapted.merge_and_unload().state_dict())


def test_a_run_repeats_and_leaves_both_folders(tiny_model, tmp_path):
    policy = {"dtensor_cfg": {"lora_cfg": LORA | {"target_modules": ["q_proj", "mlp.up_proj"]}}}
    runs = [trained(local_config(tiny_model("llama"), tmp_path / name, policy=policy)) for name in "ab"]
    assert len({(run / "adapter/adapter_model.safetensors").read_bytes() for run in runs}) == 1
    before, after = (stock_model(folder).state_dict() for folder in (tiny_model("llama"), runs[0] / "model"))
    assert {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])} == {
        "q_proj",
        "up_proj",
    }


def test_sft_learns(tiny_model, tmp_path):
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}", "policy.optimizer.kwargs.lr=1e-2"]
    assert main(["sft", "cluster.launcher=local", "logger.wandb_enabled=false", f"{KEY}.enabled=true", *settings]) == 0
    first, *_, last = read_metrics(tmp_path)
    assert last["validation/loss"] < first["validation/loss"] - 1


def test_grpos_stock_sampler_follows_the_adapters(tiny_model, tmp_path):
    settings = [f"{KEY}.enabled=true", "grpo.max_num_steps=3", "grpo.val_at_start=false", NOT_EXACT]
    records = read_metrics(trained(grpo_config(tiny_model("llama"), tmp_path, *settings)))
    assert max(record["train/token_mult_prob_error"] for record in records) < 1.0002
    assert records[0]["train/kl_penalty"] == 0 < 1e-3 < records[-1]["train/kl_penalty"]


@pytest.mark.parametrize("target", ["proj", "lm_head"])
def test_a_target_that_is_not_in_the_layers_is_refused(local_group, tiny_model, target):
    with pytest.raises(InputError, match=f"no linear '{target}'; they have q_proj, k_proj"):
        load_policy(local_group, tiny_model("llama"), lora=LORA | {"target_modules": ["q_proj", target]})


@pytest.mark.parametrize(("size", "dtype"), [(1e-4, torch.float32), (0.1, torch.bfloat16)])
def test_an_export_keeps_the_update_and_says_what_bf16_would_lose(
    local_group, tiny_model, tmp_path, capsys, size, dtype
):
    policy = load_policy(local_group, tiny_model("llama"), "bfloat16", lora={"enabled": True})
    model = local_group.worker.models["policy"]
    with torch.no_grad():
        for name, weight in model.lm.named_parameters():
            if ".lora_B." in name:
                weight.to_local().normal_(std=size, generator=torch.Generator().manual_seed(0))
    policy.export(tmp_path)

    files = tmp_path / "model.safetensors", f"{tiny_model('llama')}/model.safetensors"
    merged, base = (load_file(file)["model.layers.1.mlp.up_proj.weight"] for file in files)
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.model.layers.1.mlp.up_proj.lora_{side}.weight"].double() for side in "AB")
    update = 4 * up @ down
    errors = [(kept - base.bfloat16().double() - update).norm() / update.norm() for kept in (merged, merged.bfloat16())]
    assert merged.dtype == dtype
    assert errors[0] < 0.1
    (said,) = re.findall(r"update by ([\d.]+)%", capsys.readouterr().out)
    assert float(said) / 100 == pytest.approx(errors[1].item(), rel=0.2)
