"""Tiny random multimodal checkpoints, laid out as the published ones are."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny import VOCABULARY, tiny_tokenizer

# vLLM's CPU attention takes no narrower head.
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_VL = {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

_VISION = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_VIT = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN_VIT = _VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_QWEN = {"image_token_id": 380, "video_token_id": 381, "vision_start_token_id": 382, "vision_end_token_id": 383}
_QWEN_VL = _QWEN | {"vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0]}}
_GEMMA = {"mm_tokens_per_image": 4, "image_token_index": 380, "boi_token_index": 382, "eoi_token_index": 383}

# Each has a model type, the language model's settings, and the wrapper's.
WRAPPERS = {
    "qwen3.5": ("qwen3_5", _QWEN3_5, _QWEN | {"vision_config": _QWEN_VIT}),
    "qwen3.5 moe": (
        "qwen3_5_moe",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN | {"vision_config": _QWEN_VIT},
    ),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL | {"tie_word_embeddings": True}, _QWEN_VL | {"tie_word_embeddings": True}),
    "qwen3-vl moe": ("qwen3_vl_moe", _QWEN3_VL | _EXPERTS, _QWEN_VL),
    "gemma3": ("gemma3", _SLIDING, _GEMMA | {"vision_config": _VIT}),
    "mistral3": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        {"vision_config": _VIT | {"head_dim": 16}, "image_token_index": 380, "tie_word_embeddings": False},
    ),
}
_PROCESSORS = {"gemma3": "Gemma3", "mistral3": "Pixtral"}


def _as_published(model, tensors):
    """Returns the tensors that `save_pretrained` wrote, with what the published checkpoints do differently."""
    model_type = model.config.model_type
    fused = {name: weight.detach() for name, weight in model.named_parameters() if ".experts." in name}
    if model_type == "qwen3_vl_moe":
        fused = {name: weight.transpose(1, 2).contiguous() for name, weight in fused.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name} | fused
    if model_type.startswith("qwen3_5"):  # a head that predicts further tokens, which transformers ignores
        tensors["mtp.fc.weight"] = torch.randn(64, 128).to(model.dtype)
        tensors["mtp.norm.weight"] = torch.randn(64)
    if model_type == "qwen3_5_moe":
        tensors["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.randn(64, 48).to(model.dtype)
    return tensors


def save_tiny_wrapper(family, folder, dtype=torch.bfloat16, **text_settings):
    """Saves one of `WRAPPERS` with a tokenizer and an image processor's settings, and returns the folder's name."""
    model_type, text, settings = WRAPPERS[family]
    settings = json.loads(json.dumps(settings | {"text_config": _TEXT | text | text_settings}))  # configs change them
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start at 1 and biases at 0, where mistakes would not show
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    weights = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(_as_published(model, tensors), weights, {"format": "pt"})

    tiny_tokenizer().save_pretrained(folder)
    maker = _PROCESSORS.get(family)
    processor = {
        "image_processor_type": f"{maker or 'Qwen2VL'}ImageProcessor",
        "processor_class": f"{maker or 'Qwen3VL'}Processor",
        "patch_size": 4,
    }
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def stock_wrapper(folder, dtype=torch.float32):
    """The whole model, towers included, as transformers loads it."""
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
