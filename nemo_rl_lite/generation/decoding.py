"""Spares transformers two copies of the whole KV cache at every token: to extend it, and to repeat its heads."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "grouped_queries"
SPARE_TOKENS = 32


class _GrowingLayer(DynamicLayer):
    """Its keys and values are the start of larger tensors, and it fills their rest."""

    keys: Tensor
    values: Tensor
    _room: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used, end = self.keys.shape[2], self.keys.shape[2] + key_states.shape[2]
        if not self._room or end > self._room[0].shape[2]:
            spare = 0, 0, 0, end - used + SPARE_TOKENS
            self._room = tuple(nn.functional.pad(held, spare) for held in (self.keys, self.values))
        self._room[0][:, :, used:end], self._room[1][:, :, used:end] = key_states, value_states
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """For fewer rows. Only those that change their place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for held in (self.keys, self.values):
            held[moved] = held[rows[moved]]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]
        self._room = tuple(room[: len(rows)] for room in self._room)


def grow_in_place(cache: Any) -> None:
    """Layers of other kinds, such as those with a window, stay as they are."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _GrowingLayer


def group_queries(model: Any) -> None:
    is_grouped = any(getattr(module, "num_key_value_groups", 1) != 1 for module in model.modules())
    if is_grouped and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(IMPLEMENTATION)


def _grouped_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """For one new token, the heads that share a key head are taken as so many queries of it."""
    batch, heads, tokens, width = query.shape
    has_extras = any(isinstance(option, Tensor) for name, option in options.items() if name != "position_ids")
    if tokens > 1 or has_extras or (attention_mask is not None and attention_mask.shape[1] > 1):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width)
    output = nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(IMPLEMENTATION, _grouped_sdpa)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
