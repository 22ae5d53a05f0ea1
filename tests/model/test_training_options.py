"""Muon against torch's, frozen modules against a stock model, and continued adapters against peft."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

import nemo_rl_lite as rl
from nemo_rl_lite.config.schema import PolicyConfig, SchedulerConfig
from nemo_rl_lite.model.first_adapter import with_adapters_settings
from nemo_rl_lite.model.optimizer import learning_rate
from tests.support.experts import expert_mesh
from tests.support.layouts import mesh, whole_gradients
from tests.support.oracle import assert_gradients_close, stock_dpo_loss, stock_model
from tests.support.resuming import assert_same_run, results, run, stopped_after
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

LORA = "policy.dtensor_cfg.lora_cfg"
MUON = {"name": "muon", "kwargs": {"weight_decay": 0.1}}


def whole_weights(workers):
    def gather(worker):
        return {n: p.detach().full_tensor().clone() for n, p in worker.models["policy"].lm.model.named_parameters()}

    return workers.apply(gather)[0]


def assert_steps_as_torch(workers, folder, layout):
    policy = load_policy(workers, folder, mesh=layout, optimizer=MUON, max_grad_norm=None)
    want = whole_weights(workers)
    in_layers = [name for name, weight in want.items() if ".layers." in name and weight.dim() > 1]
    matrices = {name: list(want[name].view(-1, *want[name].shape[-2:])) for name in in_layers}
    every_matrix = [matrix for own in matrices.values() for matrix in own]
    muon = torch.optim.Muon(every_matrix, 1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([want[name] for name in want if name not in matrices], 1e-2, weight_decay=0.1)
    for seed in range(3):
        policy.forward_backward(random_pairs(4, seed), DPO_LOSS)
        for name, gradient in whole_gradients(workers).items():
            own = matrices.get(name, [want[name]])
            for weight, part in zip(own, gradient.clone().view(len(own), *own[0].shape), strict=True):
                weight.grad = part
        policy.step(1e-2)
        muon.step()
        adamw.step()
    torch.testing.assert_close(whole_weights(workers), want, rtol=0, atol=1e-6)


def test_muon_steps_as_torchs(local_group, tiny_model):
    assert_steps_as_torch(local_group, tiny_model("qwen2"), {})


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen2", {"cpu_offload": True}), ("qwen2", mesh(tp=2)), ("qwen3 moe", expert_mesh(2))]
)
def test_muon_steps_as_torchs_on_shards(two_workers, tiny_model, family, layout):
    assert_steps_as_torch(two_workers, tiny_model(family), layout)


def test_muon_with_frozen_modules_resumes_to_the_bit_and_not_as_adamw(tiny_model, tmp_path):
    settings = "policy.optimizer.name=muon", "policy.frozen_modules=[embed_tokens]", "precision=bfloat16"
    arguments = "dpo", tiny_model("llama"), tmp_path / "run"
    with stopped_after(4):
        run(*arguments, *settings)
    with pytest.raises(rl.InputError, match=r"differs in its optimizer \(muon -> None\)"):
        run(*arguments, *settings[1:])
    assert_same_run(run(*arguments, *settings), run("dpo", tiny_model("llama"), tmp_path / "whole", *settings))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_frozen_modules_stay_and_the_rest_get_the_stock_gradients(local_group, tiny_model, precision):
    folder, groups = tiny_model("qwen3"), random_pairs(4)
    frozen = ["embed_tokens", "layers.[0].self_attn", "gate_proj", "*_layernorm"]
    policy = load_policy(local_group, folder, precision, frozen_modules=frozen, checkpointing=True)
    before = whole_weights(local_group)
    assert_exact_first_step(policy)
    changed = {name for name, weight in whole_weights(local_group).items() if not torch.equal(weight, before[name])}
    words = "embed_tokens", "layers.0.self_attn", "gate_proj", "_layernorm"
    assert changed == {name for name in before if not any(word in name for word in words)}
    if precision == "float32":
        load_policy(local_group, folder, frozen_modules=frozen).forward_backward(groups, DPO_LOSS)
        stock = stock_model(folder)
        stock_dpo_loss(stock, stock_model(folder), groups).backward()
        assert_gradients_close(whole_gradients(local_group), {name: stock.get_parameter(name).grad for name in changed})


@pytest.mark.parametrize(("patterns", "message"), [(["mpl"], "there are .*mlp"), (["*"], "no weight to train")])
def test_patterns_that_match_nothing_or_everything_are_refused(local_group, tiny_model, patterns, message):
    with pytest.raises(rl.InputError, match=message):
        load_policy(local_group, tiny_model("llama"), frozen_modules=patterns)


def continued(folder, adapter):
    config = PolicyConfig(model_name=folder, dtensor_cfg={"lora_cfg": {"adapter": str(adapter)}})
    return with_adapters_settings(config).dtensor_cfg.lora_cfg.model_dump()


def save_peft_adapter(folder, path, **options):
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(stock_model(folder), settings).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "modules_to_save" in name:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(path)
    return model


def test_a_peft_adapter_is_continued_and_is_its_own_reference(local_group, tiny_model, tmp_path):
    folder, groups = tiny_model("qwen3"), random_pairs(4)
    first = save_peft_adapter(folder, tmp_path / "first", modules_to_save=["lm_head"])
    policy = load_policy(local_group, folder, lora=continued(folder, tmp_path / "first"))
    assert_exact_first_step(policy)
    policy.export(tmp_path / "out")
    ours = policy.evaluate(groups, DPO_LOSS)["loss"]
    for model in (
        peft.PeftModel.from_pretrained(stock_model(folder), tmp_path / "out/adapter"),
        stock_model(tmp_path / "out"),
    ):
        assert 0.69 > ours == pytest.approx(stock_dpo_loss(model.eval(), first, groups).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"modules_to_save": ["embed_tokens", "layers.1.mlp"]}), ("qwen3 moe", {"target_experts": True})],
)
def test_our_adapter_loads_in_peft_and_continues_from_its_bits(local_group, tiny_model, tmp_path, family, options):
    folder, groups = tiny_model(family), random_pairs(4)
    policy = load_policy(local_group, folder, "float32", lora={"enabled": True, **options})
    assert_exact_first_step(policy)
    policy.export(tmp_path)
    adapted = peft.PeftModel.from_pretrained(stock_model(folder), tmp_path / "adapter").eval()
    theirs = stock_dpo_loss(adapted, stock_model(folder), groups).item()
    assert policy.evaluate(groups, DPO_LOSS)["loss"] == pytest.approx(theirs, abs=1e-5)
    want = whole_weights(local_group)
    load_policy(local_group, folder, lora=continued(folder, tmp_path / "adapter"))
    torch.testing.assert_close(whole_weights(local_group), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"use_rslora": True}, "uses use_rslora"),
        ("llama", {"modules_to_save": ["lm_head"]}, "here they are one weight"),
        ("wide llama", {}, "was made for another model"),
        ("biased llama", {"bias": "all"}, "no weight that is trained here"),
    ],
)
def test_an_adapter_that_would_compute_otherwise_is_refused(
    local_group, tiny_model, tmp_path, family, options, message
):
    save_peft_adapter(tiny_model(family), tmp_path, **options)
    with pytest.raises(rl.InputError, match=message):
        load_policy(local_group, tiny_model("llama"), lora=continued(tiny_model("llama"), tmp_path))


def test_a_run_continues_an_adapter_and_its_evaluation_has_that_reference(tiny_model, tmp_path):
    save_peft_adapter(tiny_model("llama"), tmp_path / "first")
    settings = f"{LORA}.adapter={tmp_path / 'first'}", "precision=float32", "dpo.max_num_steps=2"
    folder = run("dpo", tiny_model("llama"), tmp_path / "run", *settings)
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["r"] == 3
    names = [load_file(own / "adapter_model.safetensors").keys() for own in (folder / "adapter", tmp_path / "first")]
    assert names[0] == names[1]
    metrics = rl.evaluate(rl.load_config("dpo", f"policy.model_name={folder / 'model'}", "cluster.launcher=local"))
    assert metrics["validation/loss"] == pytest.approx(results(folder)[-1]["validation/loss"], abs=1e-5)


SAVING = f"{LORA}.enabled=true", f"{LORA}.modules_to_save=[embed_tokens,norm]"
ON_VLLM = "cluster.launcher=ray", "policy.generation.backend=vllm", "policy.generation.exact=false"


@pytest.mark.parametrize(
    "settings",
    [
        SAVING,
        (*SAVING, "policy.generation.exact=false"),
        ("policy.frozen_modules=[q_proj,layers.0.mlp]",),
        pytest.param((*SAVING, *ON_VLLM), marks=[pytest.mark.slow, pytest.mark.vllm]),
    ],
)
def test_the_sampler_follows_what_is_trained(tiny_model, tmp_path, settings):
    more = "grpo.max_num_steps=3", "precision=float32", "policy.optimizer.kwargs.lr=2e-2"
    steps = results(run("grpo", tiny_model("wide llama"), tmp_path / "run", *settings, *more))[1:]
    assert max(step["train/token_mult_prob_error"] for step in steps) < 1.0001
    assert steps[0]["train/kl_penalty"] == 0 < steps[-1]["train/kl_penalty"]


def test_a_warm_up_ratio_and_a_minimum_rate_give_torchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=93, eta_min=1e-4)
    want = [1e-3 * step / 7 for step in range(1, 8)]
    for _ in range(93):
        want += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    schedule = SchedulerConfig(name="cosine", warmup_ratio=0.07, min_lr=1e-4)
    assert [learning_rate(1e-3, schedule, step, 100) for step in range(1, 101)] == pytest.approx(want)
