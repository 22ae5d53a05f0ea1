"""Weights are streamed from their files and back, and no worker holds a whole model."""

import json
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaForCausalLM

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model import weight_files
from nemo_rl_lite.model.lazy import LazyTensor, as_stored, lazy_tensors, read
from nemo_rl_lite.model.loading import read_on_first_rank
from nemo_rl_lite.model.pretrained import load_model
from nemo_rl_lite.model.probe import build_logprob_model
from nemo_rl_lite.model.transforms.lora import choose_trained
from nemo_rl_lite.model.weight_files import WeightFiles
from nemo_rl_lite.ops.linear import matmul
from nemo_rl_lite.utils.errors import InputError
from tests.support.layouts import cpu_workers
from tests.support.oracle import stock_model
from tests.support.runs import load_policy


def assert_has_the_stock_weights(workers, folder):
    ours = workers.worker.models["policy"].lm.model.state_dict()
    stock = stock_model(folder).state_dict()
    assert ours.keys() == stock.keys()
    for name, tensor in stock.items():
        assert torch.equal(ours[name].full_tensor(), tensor), name


def as_bf16_shards(source, folder):
    stock_model(source, torch.bfloat16).save_pretrained(folder, max_shard_size="10KB")


def as_bin(source, folder, **options):
    shutil.copy(Path(source, "config.json"), folder)
    torch.save(load_file(Path(source, "model.safetensors")), folder / "pytorch_model.bin", **options)


def as_old_bin(source, folder):
    as_bin(source, folder, _use_new_zipfile_serialization=False)


def with_another_head(source, folder):
    """Its config ties the head, but transformers unties one that differs."""
    shutil.copy(Path(source, "config.json"), folder)
    tensors = load_file(Path(source, "model.safetensors"))
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "save", "note"),
    [
        ("qwen3 moe", as_bf16_shards, "streamed"),
        ("mixtral", as_bin, "streamed"),
        ("llama", with_another_head, "streamed"),
        ("llama", as_old_bin, "read whole on the first worker, from old .bin files"),
    ],
)
def test_every_form_of_checkpoint_gives_the_stock_weights(
    local_group, tiny_model, tmp_path, capsys, family, save, note
):
    save(tiny_model(family), tmp_path)
    load_policy(local_group, str(tmp_path), reference=None, trainable=False)
    assert_has_the_stock_weights(local_group, tmp_path)
    assert f"Weights: {note}" in capsys.readouterr().out


def test_a_model_that_cannot_be_streamed_is_read_whole_and_says_so(local_group, tiny_model, monkeypatch, capsys):
    tie_weights = LlamaForCausalLM.tie_weights

    def with_numpy(self, **options):
        if not self.model.embed_tokens.weight.is_meta:
            self.model.embed_tokens.weight.detach().numpy()
        tie_weights(self, **options)

    monkeypatch.setattr(LlamaForCausalLM, "tie_weights", with_numpy)
    load_policy(local_group, tiny_model("llama"), reference=None, trainable=False)
    assert_has_the_stock_weights(local_group, tiny_model("llama"))
    assert "read whole on the first worker, since they cannot be streamed: .numpy()" in capsys.readouterr().out


def test_the_probe_and_the_adapters_are_those_of_a_model_in_memory(local_group, tiny_model):
    folder = tiny_model("qwen3 moe")
    config = PolicyConfig(model_name=folder, dtensor_cfg={"lora_cfg": {"enabled": True}})
    spec, weights = read_on_first_rank(config, seed=3)
    lm, notes, probe = build_logprob_model(load_model(folder), config.max_total_sequence_length)
    assert torch.equal(spec.probe.expected, probe.expected)
    assert (spec.notes[1:], spec.skipping_obstacle) == (notes, None)
    choose_trained(lm, config, 3, torch.device("cpu"))
    for name, weight in lm.named_parameters():
        assert isinstance(weights[name], LazyTensor) == (weight.dim() > 1 and not weight.requires_grad), name
        assert torch.equal(read(weights[name]), weight), name


def test_a_forward_pass_that_changes_a_lazy_weight_is_refused(local_group, tiny_model, monkeypatch):
    stock = LlamaForCausalLM.forward

    def halving(self, *arguments, **options):
        self.lm_head.weight[5].div_(2)
        return stock(self, *arguments, **options)

    monkeypatch.setattr(LlamaForCausalLM, "forward", halving)
    with pytest.raises(InputError, match="its forward pass changes its weights"):
        load_policy(local_group, tiny_model("llama"))


@pytest.fixture
def stored(tmp_path):
    tensors = {name: torch.randn(6, 8).bfloat16() for name in "abc"}
    save_file(tensors, tmp_path / "model.safetensors")
    return tensors, lazy_tensors(WeightFiles([str(tmp_path / "model.safetensors")]))


def test_rearranged_tensors_stay_lazy_and_can_be_stored_again(stored):
    def rearrange(a, b, c):
        fused = torch.cat([torch.stack([a, b]), c.view(2, 3, 8)], dim=1)
        return fused.transpose(1, 2).reshape(2, -1).chunk(2, dim=1)

    tensors, lazy = stored
    parts = rearrange(**lazy)
    expected = rearrange(**tensors)
    for part, values in zip(parts, expected, strict=True):
        assert isinstance(part, LazyTensor)
        assert torch.equal(read(part), values.float())
    doubled = as_stored([(part, values * 2) for part, values in zip(parts, expected, strict=True)])
    torch.testing.assert_close(doubled, {name: tensor * 2 for name, tensor in tensors.items()}, rtol=0, atol=0)


def test_our_matmul_reads_a_view_by_address(stored):
    tensors, lazy = stored
    x = torch.randn(3, 5)
    assert torch.equal(matmul(x, lazy["a"][:, 2:7].T), matmul(x, tensors["a"].float()[:, 2:7].T))


def test_a_write_through_a_view_is_kept(stored):
    tensors, lazy = stored
    lazy["a"].T[2].zero_()
    assert torch.equal(read(lazy["a"]), tensors["a"].float().index_fill(1, torch.tensor(2), 0))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_export_in_shards_is_what_transformers_would_save(local_group, tiny_model, tmp_path, monkeypatch, family):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 60_000)
    load_policy(local_group, tiny_model(family)).export(tmp_path / "ours")
    stock_model(tiny_model(family)).save_pretrained(tmp_path / "stock")
    shards = [load_file(path) for path in (tmp_path / "ours").glob("*.safetensors")]
    assert len(shards) > 1
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 60_000 for shard in shards)
    ours = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(ours, load_file(tmp_path / "stock/model.safetensors"), rtol=0, atol=0)
    for file in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "ours" / file).read_text()) == json.loads((tmp_path / "stock" / file).read_text())
    assert_has_the_stock_weights(local_group, tmp_path / "ours")


SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 6, "vocab_size": 16384}
EXPERTS = {"num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("model_type", "settings", "dtype"),
    [
        pytest.param("qwen3_moe", EXPERTS, torch.bfloat16, marks=pytest.mark.long),
        pytest.param("llama", {"intermediate_size": 3072}, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_loading_on_four_workers_adds_under_half_the_model_to_each(tmp_path, model_type, settings, dtype):
    """Counts a fresh worker's peak resident memory, less what it had before.

    That includes the probe, the worker's own fp32 shard, the files' mapped pages, and code that loading imports. The
    model is frozen, since a trained one then takes a backward pass, which needs a training step's memory.
    """
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **settings), dtype=dtype)
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    fp32_bytes = 4 * model.num_parameters()
    del model
    assert fp32_bytes > 500e6

    with cpu_workers(4) as workers:
        before = workers.apply(lambda _: psutil.Process().memory_info().rss)

        def added():
            peaks = workers.apply(lambda _: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
            return [(peak - start) / fp32_bytes for peak, start in zip(peaks, before, strict=True)]

        load_policy(workers, str(tmp_path), reference=None, trainable=False)
        shares = added()
        print(f"{fp32_bytes / 1e6:.0f} MB in fp32; each worker added {[round(share, 2) for share in shares]} of it")
        assert 0.25 < min(shares) <= max(shares) < 0.5

        # The measure does see a whole model.
        workers.apply(lambda worker: worker.rank or all(w.sum().isfinite() for w in load_model(tmp_path).parameters()))
        assert added()[0] > 1
