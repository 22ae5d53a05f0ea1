"""Samples from a stock transformers model, batched and with a KV cache, where vLLM is absent."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.data.chat.tokenizer import with_added_tokens
from nemo_rl_lite.generation.engine import Completion, EngineConfig, Request
from nemo_rl_lite.generation.grouped_attention import group_queries
from nemo_rl_lite.generation.kv_cache import grow_in_place
from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.pretrained import fastest_stock_attention, load_model, quiet_transformers
from nemo_rl_lite.model.transforms.linears import patch_linears
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.ops.sampling import PLAIN, Sampling, draw_tokens
from nemo_rl_lite.utils.errors import InputError, RunError, summarize

CACHE_TOKENS = 1 << 16  # the most in one batch's KV cache, if every sequence ran to its limit


@dataclass
class _Sequence:
    """Tracks one request while it is being sampled."""

    max_new_tokens: int
    rng: np.random.Generator  # its own, so that its tokens do not depend on the rest of the batch
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # by a stop token or a stop string

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.tokens) >= self.max_new_tokens


def _sample(logits: Tensor, uniforms: list[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Samples each sequence's next token, from one uniform number each.

    Takes logits of [batch, vocabulary]. Returns the tokens and their logprobs, both [batch, 1].
    """
    is_greedy = sampling.temperature == 0
    temperature = 1 if is_greedy else sampling.temperature
    logits = logits.float() / temperature
    if logits.isnan().any():
        raise RunError("the sampler's logits are not numbers; the model has diverged, so check the lr")
    if sampling.filters:
        logits.masked_fill_(logits < sampling.cutoffs(logits), -torch.inf)
    logprobs = logits.log_softmax(1)
    tokens = logits.argmax(1, keepdim=True) if is_greedy else draw_tokens(logprobs, uniforms)
    return tokens, logprobs.gather(1, tokens)


def _batches(requests: list[Request]) -> Iterator[list[Request]]:
    """Splits requests, in order, into batches of up to CACHE_TOKENS. A longer request is a batch of its own."""
    batch: list[Request] = []
    longest = 0
    for request in requests:
        length = len(request.prompt) + request.max_new_tokens
        longest = max(longest, length)
        if batch and longest * (len(batch) + 1) > CACHE_TOKENS:
            yield batch
            batch = []
            longest = length
        batch.append(request)
    if batch:
        yield batch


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


class TransformersEngine:
    """Implements `Engine` with a decoding loop of our own."""

    def load(self, config: EngineConfig) -> None:
        """Loads the model and samples a few tokens. Raises InputError if the loop cannot run this model."""
        quiet_transformers()
        self.config = config
        self.version = 0
        self.device = torch.device("cuda:0" if config.on_gpu else "cpu")
        self.model = load_model(config.model_name, config.revision)
        if config.vocabulary:
            self.model.resize_token_embeddings(config.vocabulary, mean_resizing=False)
        self.model.eval().requires_grad_(False)
        self.model.set_attn_implementation(fastest_stock_attention(self.model))
        group_queries(self.model)
        self.model.config.output_router_logits = False
        for parameter in self.model.parameters():  # not buffers: RoPE's frequencies must stay fp32
            parameter.data = parameter.data.to(config.dtype)
        patch_linears(self.model, self.device, config.dtype)
        self.model.to(self.device)
        self._stop_strings = config.generation.stop_strings or []
        self._tokenizer = None
        if self._stop_strings:
            self._tokenizer = with_added_tokens(config.tokenizer_name, config.tokenizer_revision, config.added_tokens)

        # Unequal lengths, so that the trial pads a prompt and drops a finished sequence.
        trial = [Request([3, 4], seed=0, max_new_tokens=2), Request([3], seed=0, max_new_tokens=3)]
        try:
            self.generate(trial, PLAIN, use_cache=False)
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError) as error:
            name = type(self.model).__name__
            raise InputError(f"the transformers sampler cannot run {name}: {summarize(error)}") from None

    @torch.no_grad()
    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        """Samples a completion for each request. Nothing is cached between calls, so `use_cache` has no effect."""
        completions = []
        for batch in _batches(requests):
            completions += self._generate_batch(batch, sampling)
        return completions

    def _generate_batch(self, requests: list[Request], sampling: Sampling) -> list[Completion]:
        logits, mask, cache = self._prefill(requests)
        sequences = [_Sequence(request.max_new_tokens, np.random.default_rng(request.seed)) for request in requests]
        running = sequences  # by batch slot
        while True:
            token_ids = self._extend(running, logits, sampling)
            unfinished = [slot for slot, sequence in enumerate(running) if not sequence.is_finished]
            if not unfinished:
                break
            if len(unfinished) < len(running):
                order = _compact(unfinished)
                running = [running[slot] for slot in order]
                slots = token_ids.new_tensor(order)
                cache.reorder_cache(slots)
                token_ids = token_ids[slots]
                mask = mask[slots]
            mask = torch.cat([mask, torch.ones_like(token_ids)], dim=1)
            logits, cache = self._forward(token_ids, mask, cache)
        return [
            Completion(sequence.tokens, sequence.logprobs, truncated=not sequence.stopped, weight_version=self.version)
            for sequence in sequences
        ]

    def _prefill(self, requests: list[Request]) -> tuple[Tensor, Tensor, Any]:
        """Runs each distinct prompt once, left-padded. Returns the logits, mask and KV cache, a slot per request."""
        prompts = list(dict.fromkeys(tuple(request.prompt) for request in requests))
        width = max(len(prompt) for prompt in prompts)
        padded_ids = []
        padded_mask = []
        for prompt in prompts:
            padding = [0] * (width - len(prompt))
            padded_ids.append(padding + list(prompt))
            padded_mask.append(padding + [1] * len(prompt))
        token_ids = torch.tensor(padded_ids, device=self.device)
        mask = token_ids.new_tensor(padded_mask)
        logits, cache = self._forward(token_ids, mask, cache=None)

        slots = token_ids.new_tensor([prompts.index(tuple(request.prompt)) for request in requests])
        cache.reorder_cache(slots)  # copies a prompt's cache for each of its requests
        grow_in_place(cache)
        return logits[slots], mask[slots], cache

    def _extend(self, sequences: list[_Sequence], logits: Tensor, sampling: Sampling) -> Tensor:
        """Samples one more token for each sequence, appends it, and returns the tokens as [batch, 1]."""
        uniforms = [sequence.rng.random() for sequence in sequences]
        token_ids, logprobs = _sample(logits, uniforms, sampling)
        for sequence, token, logprob in zip(sequences, token_ids[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.stopped = self._has_stopped(sequence.tokens)
        return token_ids

    def _forward(self, token_ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Runs the new tokens, and returns the last one's logits and the cache. The mask covers cached tokens too."""
        positions = (mask.cumsum(1) - 1).clamp_(min=0)
        new_tokens = token_ids.shape[1]
        output = self.model(
            token_ids,
            attention_mask=mask,
            position_ids=positions[:, -new_tokens:],
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1], output.past_key_values

    def _has_stopped(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.config.stop_ids:
            return True
        if self._tokenizer is None:
            return False
        # A token holds at least a byte, and one more in front settles the leading space.
        tail_length = 1 + max(len(stop.encode()) for stop in self._stop_strings)
        tail = self._tokenizer.decode(tokens[-tail_length:])
        return any(stop in tail for stop in self._stop_strings)

    def sleep(self) -> None:
        """Frees the weights' memory."""
        for parameter in self.model.parameters():
            parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def open_link(self, link: Link) -> None:
        """Connects to the policy's workers."""
        self.transport = Transport(link, self.device)

    def begin_refit(self) -> None:
        """Allocates the weights that `sleep` freed."""
        for parameter in self.model.parameters():
            storage = parameter.untyped_storage()
            if storage.nbytes() == 0:
                storage.resize_(parameter.nbytes)

    @torch.no_grad()
    def load_bucket(self, bucket: Bucket) -> None:
        """Receives a bucket and copies its tensors into the model."""
        for name, tensor in self.transport.receive(bucket).items():
            self.model.get_parameter(name).copy_(tensor)

    def finish_refit(self, version: int, sent: dict[str, int], dtype: torch.dtype) -> list[str]:
        """Records the weights' version, and returns the names of the tensors that differ from `sent`."""
        self.version = version
        held = {name: checksum(parameter, dtype) for name, parameter in self.model.named_parameters()}
        return [name for name in sent | held if sent.get(name) != held.get(name)]
