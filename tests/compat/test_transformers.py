"""Checks each use of transformers' private APIs against the installed transformers."""

import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, masking_utils
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.llama import modeling_llama

from nemo_rl_lite.utils.compat import transformers as transformers_compat
from tests.support.oracle import stock_model


def test_attention_implementation(tiny_model):
    model = stock_model(tiny_model("llama"))
    assert transformers_compat.attention_implementation(model) == "eager"
    model.set_attn_implementation("sdpa")
    assert transformers_compat.attention_implementation(model) == "sdpa"


def test_supports_sdpa(tiny_model):
    assert transformers_compat.supports_sdpa(stock_model(tiny_model("llama")))
    assert not transformers_compat.supports_sdpa(stock_model(tiny_model("bloom")))


def test_attributes_set_by_loading(tiny_model):
    loaded = stock_model(tiny_model("mixtral"))
    attributes = transformers_compat.attributes_set_by_loading(loaded)
    assert attributes["generation_config"].top_k == 2
    assert attributes["_weight_conversions"]
    assert not hasattr(AutoModelForCausalLM.from_config(loaded.config), "_weight_conversions")


def test_as_in_checkpoint(tiny_model):
    model = stock_model(tiny_model("mixtral"))
    saved = load_file(f"{tiny_model('mixtral')}/model.safetensors")
    assert model.state_dict().keys() != saved.keys()  # loading fuses the experts
    torch.testing.assert_close(transformers_compat.as_in_checkpoint(model, model.state_dict()), saved, rtol=0, atol=0)


def test_match_conversions_to_files(tiny_model):
    model = stock_model(tiny_model("qwen3 moe"))
    saved = load_file(f"{tiny_model('qwen3 moe')}/model.safetensors")
    transformers_compat.match_conversions_to_files(model, saved)
    assert transformers_compat.as_in_checkpoint(model, model.state_dict()).keys() == saved.keys()
    transformers_compat.match_conversions_to_files(
        model, {name: x for name, x in saved.items() if ".experts." not in name}
    )
    assert transformers_compat.as_in_checkpoint(model, model.state_dict()).keys() == model.state_dict().keys()


def test_weight_paths(tiny_model, tmp_path):
    model = stock_model(tiny_model("llama"))
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    shards = sorted(map(str, tmp_path.glob("*.safetensors")))
    assert len(shards) > 1
    assert transformers_compat.weight_paths(str(tmp_path), None, model.config) == shards


def test_unwrap_kernel_layer():
    def as_layer(func):  # as the `kernels` package does it, which is not a dependency
        class Layer(nn.Module):
            def forward(self, *arguments):
                return func(*arguments)

        return Layer()

    assert transformers_compat.unwrap_kernel_layer(as_layer(abs)) is abs
    assert transformers_compat.unwrap_kernel_layer(abs) is abs


def test_torch_fallback(monkeypatch):
    def scan(x):
        return x

    def fallback_of_decorated():
        decorated = use_kernel_func_from_hub_with_fallback("scan", "gpu_kernels")(scan)
        return transformers_compat.torch_fallback(transformers_compat.unwrap_kernel_layer(decorated))

    assert fallback_of_decorated() is None
    monkeypatch.setitem(sys.modules, "gpu_kernels", SimpleNamespace(scan=lambda x: -x))
    assert fallback_of_decorated() is scan


def test_is_sliding_window_mask():
    window = masking_utils.sliding_window_causal_mask_function(4)
    chunks = masking_utils.chunked_causal_mask_function(4, torch.zeros(1))
    narrowed = masking_utils.and_masks(window, chunks)
    assert transformers_compat.is_sliding_window_mask(window, 4)
    assert not transformers_compat.is_sliding_window_mask(window, 5)
    assert not transformers_compat.is_sliding_window_mask(chunks, 4)
    assert not transformers_compat.is_sliding_window_mask(narrowed, 4)


def test_rope_function():
    stock = modeling_llama.apply_rotary_pos_emb
    assert transformers_compat.rope_function(modeling_llama.LlamaAttention.forward) is stock
    assert transformers_compat.rope_function(modeling_llama.LlamaMLP.forward) is None


def test_with_rope_function(tiny_model):
    calls = []

    def rope(*arguments):
        calls.append(arguments)
        return modeling_llama.apply_rotary_pos_emb(*arguments)

    attention = stock_model(tiny_model("llama")).model.layers[0].self_attn
    forward = transformers_compat.with_rope_function(type(attention).forward, rope)
    hidden = torch.randn(1, 3, attention.config.hidden_size)
    cos_and_sin = torch.randn(2, 1, 3, attention.head_dim).unbind()
    assert torch.equal(forward(attention, hidden, cos_and_sin)[0], attention(hidden, cos_and_sin)[0])
    assert len(calls) == 1  # the stock forward does not call it
