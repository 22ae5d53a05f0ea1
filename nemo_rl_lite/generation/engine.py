"""Defines the interface of a generation engine, whichever library it runs. Token ids go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import LoraConfig
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.model.decoder import DecoderSpec
from nemo_rl_lite.ops.sampling import Sampling


@dataclass(frozen=True)
class EngineConfig:
    """Says which model an engine loads, and how it runs it."""

    model_name: str
    tokenizer_name: str  # read only to find stop strings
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
    decoder: DecoderSpec | None = None  # to run the trainer's forward pass, and not the engine's own

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.on_gpu else "cpu")


@dataclass(frozen=True)
class EngineReport:
    merging_reason: str | None = None  # why it needs LoRA's adapters merged into the weights, if it does


@dataclass(frozen=True)
class Request:
    """Asks for one completion of a prompt."""

    prompt: Sequence[int]
    seed: int
    max_new_tokens: int


@dataclass(frozen=True)
class Completion:
    """Holds the tokens sampled for one request, with their logprobs."""

    tokens: list[int]  # including the stop token
    logprobs: list[float]  # under the tempered and filtered distribution that was sampled
    truncated: bool  # it reached the length limit without stopping
    weight_version: int  # of the refit that it was sampled after


class Engine(Protocol):
    """Samples completions, and takes new weights in a refit: `begin_refit`, each `load_bucket`, `finish_refit`."""

    def load(self, config: EngineConfig) -> EngineReport:
        """Loads the model. Raises InputError if this engine cannot run it."""

    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        """Samples a completion for each request. Without `use_cache`, it reuses nothing from an earlier call."""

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
