"""Grows transformers' KV cache in place. The stock cache copies itself whole for every new token."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicLayer

SPARE_TOKENS = 32  # allocated ahead whenever a layer's buffers are full


class _GrowingLayer(DynamicLayer):
    """Keeps its keys and values, [batch, heads, tokens, head_dim], as views of buffers with room for more tokens."""

    keys: Tensor
    values: Tensor
    _key_buffer: Tensor
    _value_buffer: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Appends the new tokens' keys and values, and returns those of all tokens."""
        start = self.keys.shape[2]
        end = start + key_states.shape[2]
        if end > self._key_buffer.shape[2]:
            padding = (0, 0, 0, end - start + SPARE_TOKENS)
            self._key_buffer = nn.functional.pad(self.keys, padding)
            self._value_buffer = nn.functional.pad(self.values, padding)
        self._key_buffer[:, :, start:end] = key_states
        self._value_buffer[:, :, start:end] = value_states
        self.keys = self._key_buffer[:, :, :end]
        self.values = self._value_buffer[:, :, :end]
        return self.keys, self.values

    def reorder_cache(self, slots: Tensor) -> None:
        """Keeps only these batch slots, in this order, copying just the ones that move. The batch cannot grow."""
        count = len(slots)
        moves = slots != torch.arange(count, device=slots.device)
        targets = moves.nonzero()[:, 0]
        self.keys[targets] = self.keys[slots[targets]]
        self.values[targets] = self.values[slots[targets]]
        self.keys = self.keys[:count]
        self.values = self.values[:count]
        self._key_buffer = self._key_buffer[:count]
        self._value_buffer = self._value_buffer[:count]


def grow_in_place(cache: Any) -> None:
    """Makes a prefilled cache's full-attention layers grow in place. Others, such as sliding-window ones, stay."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _GrowingLayer
            layer._key_buffer = layer.keys
            layer._value_buffer = layer.values
