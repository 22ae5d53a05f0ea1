"""A batched, KV-cached sampler on a stock transformers model, for where vLLM is absent."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from nemo_rl_lite.generation.decoding import group_queries, grow_in_place
from nemo_rl_lite.generation.engine import Completion, EngineConfig, Request
from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.pretrained import fastest_stock_attention, load_model, quiet_transformers
from nemo_rl_lite.model.transforms.linears import patch_linears
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.utils.errors import InputError, RunError, summarize

CACHE_TOKENS = 1 << 16  # in one batch, if every sequence ran to its limit


def _pick(logits: Tensor, uniforms: list[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its logprob. One random number a token keeps a request apart from its batch."""
    logits = logits.float() / (sampling.temperature or 1)
    if logits.isnan().any():
        raise RunError("the sampler's logits are not numbers; the model has diverged, so check the lr")
    if sampling.filters:
        logits.masked_fill_(logits < sampling.cutoffs(logits), -torch.inf)
    logprobs = logits.log_softmax(1)
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(
            cumulative, cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:], right=True
        )
    return tokens, logprobs.gather(1, tokens)


def _batches(requests: list[Request]) -> Iterator[list[Request]]:
    start, longest = 0, 0
    for end, request in enumerate(requests):
        length = len(request.prompt) + request.max_new_tokens
        longest = max(longest, length)
        if end > start and longest * (end + 1 - start) > CACHE_TOKENS:
            yield requests[start:end]
            start, longest = end, length
    if requests:
        yield requests[start:]


class TransformersEngine:
    def load(self, config: EngineConfig) -> None:
        quiet_transformers()
        self.config, self.version = config, 0
        self.device = torch.device("cuda:0" if config.on_gpu else "cpu")
        self.model = load_model(config.model_name).eval().requires_grad_(False)
        self.model.set_attn_implementation(fastest_stock_attention(self.model))
        group_queries(self.model)
        self.model.config.output_router_logits = False
        for parameter in self.model.parameters():  # not buffers: RoPE's frequencies must stay fp32
            parameter.data = parameter.data.to(config.dtype)
        patch_linears(self.model, self.device, config.dtype)
        self.model.to(self.device)
        self._stops = config.generation.stop_strings or []
        self._tokenizer = AutoTokenizer.from_pretrained(config.tokenizer_name) if self._stops else None
        try:
            self.generate([Request([3, 4], 0, 2), Request([3], 0, 3)], PLAIN, use_cache=False)
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError) as error:
            name = type(self.model).__name__
            raise InputError(f"the transformers sampler cannot run {name}: {summarize(error)}") from None

    @torch.no_grad()
    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        return [completion for batch in _batches(requests) for completion in self._generate(batch, sampling)]

    def _generate(self, requests: list[Request], sampling: Sampling) -> list[Completion]:
        # Each distinct prompt is computed once, padded on the left, and its cache then copied for each request.
        prompts = list(dict.fromkeys(tuple(request.prompt) for request in requests))
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=self.device)
        mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        logits, cache = self._forward(ids, mask, None)
        rows = ids.new_tensor([prompts.index(tuple(request.prompt)) for request in requests])
        cache.reorder_cache(rows)
        grow_in_place(cache)
        logits, mask = logits[rows], mask[rows]

        generators = [np.random.default_rng(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        running = list(range(len(requests)))
        while True:
            ids, chosen = _pick(logits, [generators[index].random() for index in running], sampling)
            for index, token, logprob in zip(running, ids[:, 0].tolist(), chosen[:, 0].tolist(), strict=True):
                tokens[index].append(token)
                logprobs[index].append(logprob)
            going_on = [
                row
                for row, index in enumerate(running)
                if len(tokens[index]) < requests[index].max_new_tokens and not self._has_stopped(tokens[index])
            ]
            if not going_on:
                break
            if len(going_on) < len(running):
                last = [row for row in going_on if row >= len(going_on)]  # they fill the gaps, so that few rows move
                going_on = [row if row in going_on else last.pop() for row in range(len(going_on))]
                rows, running = ids.new_tensor(going_on), [running[row] for row in going_on]
                cache.reorder_cache(rows)
                ids, mask = ids[rows], mask[rows]
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
            logits, cache = self._forward(ids, mask, cache)
        return [Completion(t, p, not self._has_stopped(t), self.version) for t, p in zip(tokens, logprobs, strict=True)]

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp_(min=0)[:, -ids.shape[1] :]
        output = self.model(
            ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        )
        return output.logits[:, -1], output.past_key_values

    def _has_stopped(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.config.stop_ids or self._tokenizer is None:
            return tokens[-1] in self.config.stop_ids
        # A token holds at least a byte, and one more in front settles the leading space.
        tail = self._tokenizer.decode(tokens[-1 - max(len(stop.encode()) for stop in self._stops) :])
        return any(stop in tail for stop in self._stops)

    def sleep(self) -> None:
        for parameter in self.model.parameters():
            parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def open_link(self, link: Link) -> None:
        self.transport = Transport(link, self.device)

    def begin_refit(self) -> None:
        for parameter in self.model.parameters():
            if not parameter.untyped_storage().nbytes():
                parameter.untyped_storage().resize_(parameter.nbytes)

    @torch.no_grad()
    def load_bucket(self, bucket: Bucket) -> None:
        for name, tensor in self.transport.receive(bucket).items():
            self.model.get_parameter(name).copy_(tensor)

    def finish_refit(self, version: int, sent: dict[str, int], dtype: torch.dtype) -> list[str]:
        self.version = version
        held = {name: checksum(parameter, dtype) for name, parameter in self.model.named_parameters()}
        return [name for name in sent | held if sent.get(name) != held.get(name)]
