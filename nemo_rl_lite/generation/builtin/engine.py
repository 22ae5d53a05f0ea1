"""The built-in sampler: a batched decoding loop with a KV cache, for where vLLM is absent."""

import time
from collections import deque

import torch
from torch import Tensor

from nemo_rl_lite.generation.builtin.paged import PagedCacheBatch
from nemo_rl_lite.generation.builtin.routes import RouteRecorder
from nemo_rl_lite.generation.builtin.sequence import Batch, Sequence
from nemo_rl_lite.generation.builtin.stock import StockBatch, load_stock_model
from nemo_rl_lite.generation.engine import (
    SLICE_SECONDS,
    Completion,
    CompletionMaker,
    EngineConfig,
    EngineReport,
    Progress,
    Request,
    VersionSpan,
)
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.generation.weights import ModuleWeights
from nemo_rl_lite.model.decoder import Decoder
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.model.transforms.lora import is_adapter
from nemo_rl_lite.ops.draw import draw_each, uniform_for
from nemo_rl_lite.ops.logprobs import CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS
from nemo_rl_lite.utils.errors import InputError, summarize


class TransformersEngine:
    """Implements `Engine` with a decoding loop of our own. It caches no prefix from one request for a later one."""

    def load(self, config: EngineConfig) -> EngineReport:
        """Loads the model. Raises InputError if the loop cannot run it."""
        quiet_transformers()
        self.config = config
        self.version = 0
        self._decoder = Decoder(config.decoder, config.device) if config.decoder else None
        self.model = self._decoder.lm.model if self._decoder else load_stock_model(config)
        self.weights = ModuleWeights(self.model, config.device)
        self._recorder = RouteRecorder(self.model) if config.returns_routes else None
        self._frozen_copies: dict[str, Tensor] = {}
        self._maker = CompletionMaker(config)
        self._waiting: deque[Sequence] = deque()
        self._batch: Batch | None = None
        if not config.decoder:
            self._try_out()
        return EngineReport()

    def _try_out(self) -> None:
        # Unequal lengths, so that the trial pads a prompt and drops a finished sequence.
        trial = {0: Request([3, 4], seed=0, max_new_tokens=2), 1: Request([3], seed=0, max_new_tokens=3)}
        try:
            self.advance(trial)
            while self._batch:
                self.advance({})
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError) as error:
            name = type(self.model).__name__
            raise InputError(f"the transformers sampler cannot run {name}: {summarize(error)}") from None

    def _new_batch(self) -> Batch:
        most_logits = GPU_CHUNK_ELEMENTS if self.config.on_gpu else CHUNK_ELEMENTS  # as in the trainer's head
        max_size = max(1, most_logits // len(self.model.get_output_embeddings().weight))
        if self._decoder:
            return PagedCacheBatch(self._decoder, max_size, self.config.max_length)
        return StockBatch(self.model, max_size, self._recorder)

    def _unfinished(self) -> list[Sequence]:
        """Returns the sequences in the batch that have more tokens to come."""
        return [sequence for sequence in self._batch.running if not sequence.is_finished] if self._batch else []

    @torch.no_grad()
    def advance(self, requests: dict[int, Request]) -> Progress:
        """Takes on new requests, and samples for a slice of time."""
        self._waiting += [Sequence(number, one, list(map(int, one.prompt))) for number, one in requests.items()]
        finished: dict[int, Completion] = {}
        tokens = 0
        deadline = time.monotonic() + SLICE_SECONDS
        while (self._waiting or self._unfinished()) and time.monotonic() < deadline:
            self._batch = self._batch or self._new_batch()
            due, logits = self._batch.step(self._waiting)
            if due:
                self._extend(due, logits)
            del logits  # or two steps' would be in memory at once
            tokens += len(due)
            finished |= {one.number: self._completion(one) for one in due if one.is_finished}
        if not (self._waiting or self._unfinished()):
            self._batch = None  # and with it the KV cache
        return Progress(finished, len(self._waiting), tokens)

    def _completion(self, sequence: Sequence) -> Completion:
        routes = sequence.routes.whole() if sequence.routes else None
        return self._maker.make(sequence.tokens, sequence.logprobs, not sequence.stopped, sequence.spans, routes)

    def _extend(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Samples one more token for each sequence, and appends it."""
        uniforms = [uniform_for(sequence.request.seed, len(sequence.tokens)) for sequence in sequences]
        tokens, logprobs = draw_each(logits, uniforms, [sequence.request.sampling for sequence in sequences])
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            if not sequence.spans or sequence.spans[-1].version != self.version:
                sequence.spans.append(VersionSpan(len(sequence.tokens), self.version))
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.stopped = self._has_stopped(sequence)

    def _has_stopped(self, sequence: Sequence) -> bool:
        if sequence.tokens[-1] in self.config.stop_ids:
            return True
        stop_strings = [*(self.config.generation.stop_strings or ()), *sequence.request.stop_strings]
        if not stop_strings:
            return False
        # A token holds at least a byte, and one more in front settles the leading space.
        tail_length = 1 + max(len(stop.encode()) for stop in stop_strings)
        tail = self._maker.decode(sequence.tokens[-tail_length:])
        return any(stop in tail for stop in stop_strings)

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
        self._waiting.extendleft(reversed(self._unfinished()))  # their KV cache is that of the old weights
        self._batch = None
        return self.weights.finish(sent)
