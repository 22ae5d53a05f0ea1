"""Decodes with the stock model and its own KV cache. It serves models whose forward pass cannot be exact."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.generation.builtin.grouped_attention import group_queries
from nemo_rl_lite.generation.builtin.kv_cache import grow_in_place
from nemo_rl_lite.generation.builtin.routes import RouteRecorder
from nemo_rl_lite.generation.builtin.sequence import CACHE_TOKENS, Sequence
from nemo_rl_lite.generation.engine import EngineConfig
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.pretrained import fastest_stock_attention, load_model
from nemo_rl_lite.model.transforms.experts import patch_experts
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
    if config.lora.enabled and config.lora.target_experts:
        patch_experts(model)  # the stock experts would ignore their adapters
    if config.lora.enabled:
        Adapters(model, find_layers(model), config.lora, seed=0, device=config.device)
    model.eval().requires_grad_(False)
    for parameter in model.parameters():  # not buffers: RoPE's frequencies must stay fp32
        parameter.data = parameter.data.to(config.dtype)
    patch_linears(model, config.device, config.dtype)
    return model.to(config.device)


def _compact(slots: list[int]) -> list[int]:
    """Orders the batch slots that are kept so that few move: the last ones fill the gaps, and the rest stay put."""
    count = len(slots)
    kept = set(slots)
    movers = [slot for slot in slots if slot >= count]
    order = []
    for slot in range(count):
        if slot in kept:
            order.append(slot)
        else:
            order.append(movers.pop())
    return order


class StockBatch:
    """Implements `Batch` with a left-padded cache. That cannot grow, so sequences join only when it is empty."""

    def __init__(self, model: Any, max_size: int, recorder: RouteRecorder | None = None) -> None:
        self._model = model
        self._recorder = recorder
        self._max_size = max_size
        self._cache: Any = None
        self._mask = torch.empty(0)
        self.running: list[Sequence] = []  # by batch slot

    def step(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor]:
        unfinished = [slot for slot, sequence in enumerate(self.running) if not sequence.is_finished]
        if not unfinished:
            self._admit(waiting)
            return self.running, self._prefill()
        if len(unfinished) < len(self.running):
            order = _compact(unfinished)
            self.running = [self.running[slot] for slot in order]
            self._keep(order)
        token_ids = self._mask.new_tensor([sequence.tokens[-1:] for sequence in self.running])
        self._mask = torch.cat([self._mask, torch.ones_like(token_ids)], dim=1)
        logits = self._forward(token_ids)
        self._log_routes(list(range(len(self.running))))
        return self.running, logits

    def _admit(self, waiting: deque[Sequence]) -> None:
        """Takes sequences, in order, up to CACHE_TOKENS. A longer one is a batch of its own."""
        self.running = [waiting.popleft()]
        longest = self.running[0].max_length
        while waiting and len(self.running) < self._max_size:
            longest = max(longest, waiting[0].max_length)
            if longest * (len(self.running) + 1) > CACHE_TOKENS:
                return
            self.running.append(waiting.popleft())

    def _prefill(self) -> Tensor:
        """Runs each distinct context once. Returns the logits of each sequence's next token."""
        contexts = [tuple(sequence.context) for sequence in self.running]
        distinct = list(dict.fromkeys(contexts))
        width = max(map(len, distinct))
        padded_ids = []
        padded_mask = []
        for context in distinct:
            padding = [0] * (width - len(context))
            padded_ids.append(padding + list(context))
            padded_mask.append(padding + [1] * len(context))
        token_ids = torch.tensor(padded_ids, device=self._model.device)
        self._mask = token_ids.new_tensor(padded_mask)
        self._cache = None
        logits = self._forward(token_ids)

        slots = [distinct.index(context) for context in contexts]
        self._log_routes(slots)
        self._keep(slots)  # copies a context's cache for each of its sequences
        grow_in_place(self._cache)
        return logits[slots]

    def _log_routes(self, slots: list[int]) -> None:
        """Gives each sequence the routes of its slot in the last forward pass. Padding comes before position 0."""
        if self._recorder is None or not any(sequence.routes for sequence in self.running):
            return
        routes = self._recorder.last_routes(len(self._mask))
        for sequence, slot in zip(self.running, slots, strict=True):
            if sequence.routes:
                sequence.routes.add(routes[slot], end=len(sequence.prompt) + len(sequence.tokens))

    def _keep(self, slots: list[int]) -> None:
        indices = self._mask.new_tensor(slots)
        self._cache.reorder_cache(indices)
        self._mask = self._mask[indices]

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
