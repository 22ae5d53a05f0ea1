"""Decodes with the stock model and its own KV cache. It serves models whose forward pass cannot be exact."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.generation.builtin.grouped_attention import group_queries
from nemo_rl_lite.generation.builtin.kv_cache import grow_in_place
from nemo_rl_lite.generation.engine import EngineConfig, Request
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.pretrained import fastest_stock_attention, load_model
from nemo_rl_lite.model.transforms.linears import patch_linears
from nemo_rl_lite.model.transforms.lora import Adapters


def load_stock_model(config: EngineConfig) -> Any:
    """Loads the model in the engine's dtype, with adapters if the policy has them."""
    model = load_model(config.model_name, config.revision)
    if config.vocabulary:
        model.resize_token_embeddings(config.vocabulary, mean_resizing=False)
    model.set_attn_implementation(fastest_stock_attention(model))
    group_queries(model)
    model.config.output_router_logits = False
    if config.lora.enabled:
        Adapters(model, find_layers(model), config.lora, seed=0, device=config.device)
    model.eval().requires_grad_(False)
    for parameter in model.parameters():  # not buffers: RoPE's frequencies must stay fp32
        parameter.data = parameter.data.to(config.dtype)
    patch_linears(model, config.device, config.dtype)
    return model.to(config.device)


class StockBatch:
    """Holds the left-padded KV cache of the requests that are running."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None

    def prefill(self, requests: Sequence[Request]) -> Tensor:
        """Runs each distinct prompt once. Returns the logits of each request's first token."""
        prompts = list(dict.fromkeys(tuple(request.prompt) for request in requests))
        width = max(len(prompt) for prompt in prompts)
        padded_ids = []
        padded_mask = []
        for prompt in prompts:
            padding = [0] * (width - len(prompt))
            padded_ids.append(padding + list(prompt))
            padded_mask.append(padding + [1] * len(prompt))
        token_ids = torch.tensor(padded_ids, device=self._model.device)
        self._mask = token_ids.new_tensor(padded_mask)
        logits = self._forward(token_ids)

        slots = [prompts.index(tuple(request.prompt)) for request in requests]
        self.keep(slots)  # copies a prompt's cache for each of its requests
        grow_in_place(self._cache)
        return logits[slots]

    def keep(self, slots: list[int]) -> None:
        """Keeps only these batch slots, in this order."""
        indices = self._mask.new_tensor(slots)
        self._cache.reorder_cache(indices)
        self._mask = self._mask[indices]

    def decode(self, tokens: list[int]) -> Tensor:
        """Runs one more token in each slot, and returns the logits of the next."""
        token_ids = self._mask.new_tensor(tokens)[:, None]
        self._mask = torch.cat([self._mask, torch.ones_like(token_ids)], dim=1)
        return self._forward(token_ids)

    def _forward(self, token_ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp_(min=0)
        new_tokens = token_ids.shape[1]
        output = self._model(
            token_ids,
            attention_mask=self._mask,
            position_ids=positions[:, -new_tokens:],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.past_key_values
        return output.logits[:, -1]
