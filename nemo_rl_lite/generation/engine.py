"""Defines the interface of a generation engine, whichever library it runs. Token ids go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from nemo_rl_lite.batch import Tokens
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import LoraConfig
from nemo_rl_lite.data.chat.tokenizer import with_added_tokens
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.model.decoder import DecoderSpec
from nemo_rl_lite.ops.sampling import PLAIN, Sampling

SLICE_SECONDS = 0.05  # after which an engine reports, and takes new requests


@dataclass(frozen=True)
class EngineConfig:
    """Says which model an engine loads, and how it runs it."""

    model_name: str
    tokenizer_name: str
    on_gpu: bool
    dtype: torch.dtype
    max_length: int
    stop_ids: list[int]
    generation: GenerationConfig
    added_tokens: list[str] = field(default_factory=list)
    vocabulary: int | None = None  # if the policy was resized for them; the weights on disk then do not fit
    revision: str | None = None  # of a hub model
    tokenizer_revision: str | None = None
    lora: LoraConfig = field(default_factory=LoraConfig)
    takes_stop_strings: bool = False  # in its requests
    decoder: DecoderSpec | None = None  # to run the trainer's forward pass, and not the engine's own
    returns_routes: bool = False  # to the requests that ask for them

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.on_gpu else "cpu")


@dataclass(frozen=True)
class EngineReport:
    merging_reason: str | None = None  # why it needs LoRA's adapters merged into the weights, if it does


@dataclass(frozen=True)
class Request:
    """Asks for one completion of a prompt."""

    prompt: Tokens
    seed: int
    max_new_tokens: int
    sampling: Sampling = PLAIN
    stop_strings: Sequence[str] = ()  # beside the run's
    cache_salt: str | None = None  # only requests with the same one share cached prefixes
    routes_from: int | None = None  # asks for the routes from this position on, which is within the prompt


class VersionSpan(NamedTuple):
    """Says from which of a completion's tokens on the weights of one refit were in use."""

    start: int
    version: int


@dataclass(frozen=True, eq=False)
class Completion:
    """Holds the tokens sampled for one request, with their logprobs."""

    tokens: np.ndarray  # int32, including the stop token
    logprobs: np.ndarray  # fp32, under the tempered and filtered distribution that was sampled
    text: str  # without the stop token. The engines decode it, since the driver would take too long for them all
    truncated: bool  # it reached the length limit without stopping
    version_spans: Sequence[VersionSpan]
    # (tokens, layers with experts, top k), from the request's `routes_from` to the last token but one.
    routes: np.ndarray | None = None

    def copy(self) -> "Completion":
        routes = None if self.routes is None else self.routes.copy()
        return replace(self, tokens=self.tokens.copy(), logprobs=self.logprobs.copy(), routes=routes)

    @property
    def versions(self) -> np.ndarray:
        """Each token's version. If all have the same, it takes no memory."""
        starts, versions = zip(*self.version_spans, strict=True)
        if len(versions) == 1:
            return np.broadcast_to(np.int32(versions[0]), len(self.tokens))
        return np.repeat(np.array(versions, np.int32), np.diff([*starts, len(self.tokens)]))


@dataclass(frozen=True)
class Progress:
    """What an engine did in one slice of time."""

    finished: dict[int, Completion]  # by the numbers of their requests
    waiting: int  # requests that it has no room to begin
    tokens: int  # about how many it sampled


class CompletionMaker:
    """Turns what an engine has sampled into a `Completion`."""

    def __init__(self, config: EngineConfig) -> None:
        self._stop_ids = config.stop_ids
        self._tokenizer = with_added_tokens(config.tokenizer_name, config.tokenizer_revision, config.added_tokens)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def make(
        self,
        tokens: list[int],
        logprobs: list[float],
        truncated: bool,
        spans: list[VersionSpan],
        routes: np.ndarray | None = None,
    ) -> Completion:
        text = self.decode(tokens[:-1] if tokens[-1] in self._stop_ids else tokens)
        return Completion(np.array(tokens, np.int32), np.array(logprobs, np.float32), text, truncated, spans, routes)


class Engine(Protocol):
    """Samples completions, and takes new weights in a refit: `begin_refit`, each `load_bucket`, `finish_refit`.

    A refit may come between any two calls of `advance`. Requests that are under way then compute their KV cache again.
    """

    def load(self, config: EngineConfig) -> EngineReport:
        """Loads the model. Raises InputError if this engine cannot run it."""

    def advance(self, requests: dict[int, Request]) -> Progress:
        """Takes on new requests, by number, and samples for about SLICE_SECONDS or until none is left."""

    def sleep(self) -> None:
        """Frees the GPU's memory until the next refit. Frozen weights wait in host memory, and others are dropped."""

    def open_link(self, link: Link) -> None:
        """Connects to the policy's workers, once, before the first refit."""

    def begin_refit(self) -> None:
        """Prepares to take new weights, allocating them again after `sleep`."""

    def load_bucket(self, bucket: Bucket) -> None:
        """Receives one bucket of weights and loads it into the model."""

    def finish_refit(self, version: int, sent: dict[str, int]) -> list[str]:
        """Ends a refit, and returns the names of the tensors whose checksums differ from the latest ones `sent`."""
