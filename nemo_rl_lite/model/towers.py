"""Reduces a multimodal model to its language model. Its other towers take no memory, and the export copies them."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


class Tower(nn.Module):
    """Stands where a tower was. It has no weights, and a forward pass that reaches it fails."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: object, **__: object) -> None:
        raise NotImplementedError(f"it runs {self.name} on text too")


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Tells whether the config is that of a language model with towers for images or audio around it."""
    return config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def is_language_model(config: PreTrainedConfig) -> bool:
    """Tells whether transformers can load this model as a causal language model, alone or among towers."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (is_causal or is_multimodal(config)) and not config.is_encoder_decoder


def auto_class(config: PreTrainedConfig) -> Any:
    """Returns transformers' class that loads this model for text. Checkpoints hold weights under its names."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def parent_name(model: nn.Module, child: nn.Module) -> str:
    """Returns the name of the module that holds this one."""
    return next(name for name, module in model.named_modules() if module is child).rpartition(".")[0]


def _is_tower(module: nn.Module) -> bool:
    if next(module.parameters(), None) is None:
        return False
    # Gemma 3n looks every token up in small modules beside its language model.
    embeds_tokens = any(isinstance(child, nn.Embedding) for child in module.children())
    return isinstance(module, PreTrainedModel) or not embeds_tokens


def remove_towers(model: PreTrainedModel) -> None:
    """Removes the encoders and projectors, which lie beside a multimodal model's language model."""
    if not is_multimodal(model.config) or model.get_decoder() is model:
        return
    for_text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    parent = model.get_submodule(parent_name(model, model.get_decoder()))
    for name, child in list(parent.named_children()):
        if for_text.isdisjoint(child.modules()) and _is_tower(child):
            setattr(parent, name, Tower(name))


def build_on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    """Builds the stock model without its towers, with fp32 weights on the meta device and eager attention."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
    remove_towers(model)
    return model
