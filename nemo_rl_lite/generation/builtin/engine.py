"""The built-in sampler: a batched decoding loop with a KV cache, for where vLLM is absent."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nemo_rl_lite.data.chat.tokenizer import with_added_tokens
from nemo_rl_lite.generation.builtin.paged import PagedCacheBatch
from nemo_rl_lite.generation.builtin.stock import StockBatch, load_stock_model
from nemo_rl_lite.generation.engine import Completion, EngineConfig, EngineReport, Request
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.generation.weights import ModuleWeights
from nemo_rl_lite.model.decoder import Decoder
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.model.transforms.lora import is_adapter
from nemo_rl_lite.ops.attention.paged import page_tokens
from nemo_rl_lite.ops.draw import draw_tokens, uniform_for
from nemo_rl_lite.ops.logprobs import CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.utils.errors import InputError, summarize

CACHE_TOKENS = 1 << 16  # the most in one batch's KV cache, if every sequence ran to its limit


@dataclass
class _Sequence:
    """Tracks one request while it is being sampled."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # by a stop token or a stop string

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.tokens) >= self.request.max_new_tokens


def _batches(requests: list[Request], max_size: int, page_size: int) -> Iterator[list[Request]]:
    """Splits requests, in order, into batches of up to `max_size` and CACHE_TOKENS. A longer one is a batch alone."""
    batch: list[Request] = []
    longest = 0
    for request in requests:
        length = len(request.prompt) + request.max_new_tokens
        length += -length % page_size
        longest = max(longest, length)
        if batch and (len(batch) == max_size or longest * (len(batch) + 1) > CACHE_TOKENS):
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

    _new_batch: Callable[[], PagedCacheBatch | StockBatch]

    def load(self, config: EngineConfig) -> EngineReport:
        """Loads the model. Raises InputError if the loop cannot run it."""
        quiet_transformers()
        self.config = config
        self.version = 0
        if config.decoder:
            decoder = Decoder(config.decoder, config.device)
            self.model = decoder.lm.model
            self._new_batch = functools.partial(PagedCacheBatch, decoder)
            self._page_size = page_tokens(config.on_gpu)
        else:
            self.model = load_stock_model(config)
            self._new_batch = functools.partial(StockBatch, self.model)
            self._page_size = 1
        self.weights = ModuleWeights(self.model, config.device)
        self._frozen_copies: dict[str, Tensor] = {}
        most_logits = GPU_CHUNK_ELEMENTS if config.on_gpu else CHUNK_ELEMENTS  # as in the trainer's head
        self._max_batch_size = max(1, most_logits // len(self.model.get_output_embeddings().weight))
        self._stop_strings = config.generation.stop_strings or []
        self._tokenizer = None
        if self._stop_strings:
            self._tokenizer = with_added_tokens(config.tokenizer_name, config.tokenizer_revision, config.added_tokens)
        if not config.decoder:
            self._try_out()
        return EngineReport()

    def _try_out(self) -> None:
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
        for batch in _batches(requests, self._max_batch_size, self._page_size):
            completions += self._generate_batch(batch, sampling)
        return completions

    def _generate_batch(self, requests: list[Request], sampling: Sampling) -> list[Completion]:
        batch = self._new_batch()
        sequences = [_Sequence(request) for request in requests]
        running = sequences  # by batch slot
        self._extend(running, batch.prefill(requests), sampling)
        while not all(sequence.is_finished for sequence in running):
            unfinished = [slot for slot, sequence in enumerate(running) if not sequence.is_finished]
            if len(unfinished) < len(running):
                order = _compact(unfinished)
                running = [running[slot] for slot in order]
                batch.keep(order)
            last_tokens = [sequence.tokens[-1] for sequence in running]
            self._extend(running, batch.decode(last_tokens), sampling)
        return [
            Completion(sequence.tokens, sequence.logprobs, truncated=not sequence.stopped, weight_version=self.version)
            for sequence in sequences
        ]

    def _extend(self, sequences: list[_Sequence], logits: Tensor, sampling: Sampling) -> None:
        """Samples one more token for each sequence, and appends it."""
        uniforms = [uniform_for(sequence.request.seed, len(sequence.tokens)) for sequence in sequences]
        tokens, logprobs = draw_tokens(logits, uniforms, sampling)
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.stopped = self._has_stopped(sequence.tokens)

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
        """Frees the weights' memory. Under LoRA it first copies the frozen ones to the host, once."""
        for name, parameter in self.weights.parameters.items():
            if self.config.lora.enabled and not is_adapter(name) and name not in self._frozen_copies:
                self._frozen_copies[name] = parameter.cpu().pin_memory()
            parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def open_link(self, link: Link) -> None:
        """Connects to the policy's workers."""
        self.weights.open_link(link)

    @torch.no_grad()
    def begin_refit(self) -> None:
        """Allocates the weights that `sleep` freed, and brings the frozen ones back."""
        for name, parameter in self.weights.parameters.items():
            storage = parameter.untyped_storage()
            if storage.nbytes():
                continue
            storage.resize_(parameter.nbytes)
            if name in self._frozen_copies:
                parameter.copy_(self._frozen_copies[name], non_blocking=True)

    def load_bucket(self, bucket: Bucket) -> None:
        """Receives a bucket and copies its tensors into the model."""
        self.weights.load_bucket(bucket)

    def finish_refit(self, version: int, sent: dict[str, int]) -> list[str]:
        """Records the weights' version, and returns the names of the tensors that differ from `sent`."""
        self.version = version
        return self.weights.finish(sent)
