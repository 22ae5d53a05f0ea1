"""A multimodal checkpoint trains on text, and is exported whole."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_rl_lite.utils.compat.transformers import as_in_checkpoint
from tests.support.layouts import cpu_workers, mesh, whole_gradients
from tests.support.multimodal import WRAPPERS, save_tiny_wrapper, stock_wrapper
from tests.support.oracle import assert_gradients_close, drift, stock_dpo_loss, stock_logprobs, stock_model
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy, local_config, trained, write_jsonl
from tests.support.tiny import VOCABULARY, random_pairs

LORA = {"enabled": True, "dim": 4}
FROZEN = ("visual", "vision_tower", "multi_modal_projector", "mtp")


def cases(*by_default):
    return [pytest.param(family, marks=[] if family in by_default else [pytest.mark.slow]) for family in WRAPPERS]


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    return lambda family: str(root / family) if (root / family).exists() else save_tiny_wrapper(family, root / family)


def stored(folder):
    return load_file(Path(folder, "model.safetensors"))


def is_frozen(name):
    return name.removeprefix("model.").startswith(FROZEN)


def is_same(a, b):
    return a.dtype == b.dtype and torch.equal(a, b)


def without_wrapper(tensors):
    return {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}


def assert_stock_gradients(workers, folder, **settings):
    groups = random_pairs(4)
    policy = load_policy(workers, folder, **settings)
    workers.apply(lambda worker: drift(worker.models["policy"].lm) is None)
    loss = policy.forward_backward(groups, DPO_LOSS).metrics["loss"]
    stock = drift(stock_wrapper(folder))
    expected = stock_dpo_loss(stock, stock_wrapper(folder), groups)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    gradients = {name: weight.grad for name, weight in stock.named_parameters() if weight.grad is not None}
    assert_gradients_close(without_wrapper(whole_gradients(workers)), without_wrapper(gradients))
    return policy


def assert_gives_the_policys_logprobs(model, policy):
    (group,) = groups = random_pairs(2)[1:]
    with torch.no_grad():
        expected = torch.cat([stock_logprobs(model, group.prompt, reply) for reply in group.continuations])
    (outputs,) = policy.forward(groups)
    torch.testing.assert_close(torch.cat([output.logprobs for output in outputs]), expected, atol=1e-4, rtol=0)


def assert_exported_whole(original, export, changes):
    """`changes` tells by name which tensors were trained."""
    before = stored(original)
    after = stored(export)
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    assert any(map(is_frozen, before))
    for name in before:
        if changes(name):
            assert not torch.equal(before[name].float(), after[name].float()), name
        else:
            assert is_same(before[name], after[name]), name
    assert (export / "preprocessor_config.json").read_text() == Path(original, "preprocessor_config.json").read_text()
    config = Path(original, "config.json").read_text().replace('"bfloat16"', '"float32"')
    assert json.loads((export / "config.json").read_text()) == json.loads(config)
    model, report = AutoModelForImageTextToText.from_pretrained(export, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize("family", cases("qwen3.5", "qwen3.5 moe", "qwen3-vl", "gemma3", "mistral3"))
def test_a_wrapper_trains_as_the_stock_one_and_is_exported_whole(local_group, wrapper, family, tmp_path, capsys):
    policy = assert_stock_gradients(local_group, wrapper(family))
    policy.step(1e-2)
    policy.export(tmp_path)
    exported = assert_exported_whole(wrapper(family), tmp_path, lambda name: not is_frozen(name))
    assert_gives_the_policys_logprobs(exported, policy)

    assert not any(is_frozen(name) for name, _ in local_group.worker.models["policy"].lm.model.named_parameters())
    said = capsys.readouterr().out
    assert "each prompt stored once" in said
    for part in FROZEN:
        size = sum(x.numel() for name, x in stored(wrapper(family)).items() if part in name.split(".")[:2])
        assert (f"{part} ({size:,} parameters)" in said) == bool(size)


@pytest.mark.parametrize("family", cases("qwen3.5 moe", "gemma3"))
def test_an_adapter_loads_on_the_original(local_group, family, tmp_path):
    # With this many adapters, peft saves their names' suffixes, which a tower has too.
    layer_types = WRAPPERS[family][1].get("layer_types")
    deeper = {"num_hidden_layers": 4} | ({"layer_types": layer_types * 2} if layer_types else {})
    folder = save_tiny_wrapper(family, tmp_path / "original", **deeper)
    policy = load_policy(local_group, folder, lora=LORA | {"target_experts": family.endswith("moe")})
    policy.forward_backward(random_pairs(4), DPO_LOSS)
    policy.step(1e-2)
    export = tmp_path / "export"
    policy.export(export)

    matrices = {name for name, tensor in stored(folder).items() if tensor.dim() == 2}

    def has_adapter(name):
        is_linear = name in matrices
        return (
            (is_linear or ".experts." in name)
            and "layers." in name
            and not is_frozen(name)
            and not name.endswith("mlp.gate.weight")
        )

    assert_gives_the_policys_logprobs(assert_exported_whole(folder, export, has_adapter), policy)
    for load in (stock_wrapper, stock_model) if family.startswith("qwen3.5") else (stock_wrapper,):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")  # those for the other class
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(load(folder), export / "adapter")
        assert_gives_the_policys_logprobs(adapted, policy)
        assert adapted.peft_config["default"].base_model_name_or_path == folder


def test_a_tied_head_that_the_files_repeat_is_exported_trained(local_group, tmp_path):
    folder = save_tiny_wrapper("qwen3-vl", tmp_path / "original")
    tensors = {name: tensor.clone() for name, tensor in stored(folder).items()}
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    policy = load_policy(local_group, folder)
    policy.forward_backward(random_pairs(4), DPO_LOSS)
    policy.step(1e-2)
    policy.export(tmp_path / "export")
    exported = assert_exported_whole(folder, tmp_path / "export", lambda name: not is_frozen(name))
    assert_gives_the_policys_logprobs(exported, policy)


@pytest.mark.parametrize("family", cases("qwen3.5 moe", "qwen3-vl moe"))
def test_a_refit_has_the_names_and_shapes_of_the_files(local_group, wrapper, family):
    """Qwen3.5's files fuse its experts but not those of the ignored `mtp`, and Qwen3-VL's transpose them."""
    load_policy(local_group, wrapper(family), reference=None, trainable=False)
    model = local_group.worker.models["policy"].lm.model
    weights = {name: weight.detach().full_tensor() for name, weight in model.named_parameters()}
    expected = {name: tensor.float() for name, tensor in stored(wrapper(family)).items() if not is_frozen(name)}
    torch.testing.assert_close(as_in_checkpoint(model, weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_weights_keep_the_names_that_earlier_checkpoints_have(local_group, wrapper, family):
    load_policy(local_group, wrapper(family))
    model = local_group.worker.models["policy"].lm.model
    earlier = AutoModelForCausalLM.from_pretrained(wrapper(family))
    assert list(dict(model.named_parameters())) == [n for n, _ in earlier.named_parameters() if not is_frozen(n)]


def test_a_run_with_new_tokens_and_images_exports_a_model_that_loads(wrapper, tmp_path, capsys):
    rows = [{"prompt": f"What is {n}?", "chosen": "<t7>", "rejected": "No", "images": ["a.png"]} for n in range(8)]
    tokens = [f"<t{n}>" for n in range(VOCABULARY)]
    lora = {"dtensor_cfg": {"lora_cfg": LORA}, "tokenizer": {"add_tokens": tokens}, "train_global_batch_size": 4}
    data = {"train": {"data_path": write_jsonl(tmp_path / "rows.jsonl", rows)}}
    export = trained(local_config(wrapper("mistral3"), tmp_path / "run", policy=lora, data=data)) / "model"
    assert "with images, audio or video, which are left out" in "".join(capsys.readouterr())
    model = stock_wrapper(export)
    assert len(model.lm_head.weight) == len(model.get_input_embeddings().weight) > VOCABULARY
    assert torch.equal(model.lm_head.weight[:300], stock_wrapper(wrapper("mistral3")).lm_head.weight[:300])


@pytest.mark.slow
def test_wrappers_under_tensor_parallelism(wrapper, tmp_path, capsys):
    with cpu_workers(2) as workers:
        for family in WRAPPERS:
            policy = assert_stock_gradients(workers, wrapper(family), mesh=mesh(tp=2))
            assert "; 0 linears split" not in capsys.readouterr().out
            policy.step(1e-2)
            policy.export(tmp_path / family)
            exported = assert_exported_whole(wrapper(family), tmp_path / family, lambda name: not is_frozen(name))
            assert_gives_the_policys_logprobs(exported, policy)
            assert_exact_first_step(load_policy(workers, wrapper(family), "bfloat16", mesh=mesh(tp=2), lora=LORA))
