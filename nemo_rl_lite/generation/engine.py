"""What a generation worker does, whichever library it runs. Token ids go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.ops.sampling import Sampling


@dataclass(frozen=True)
class EngineConfig:
    model_name: str
    tokenizer_name: str  # read only to find stop strings
    on_gpu: bool
    dtype: torch.dtype
    max_length: int
    stop_ids: list[int]
    generation: GenerationConfig


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    seed: int
    max_new_tokens: int


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the token that stopped it
    logprobs: list[float]  # under the tempered and filtered distribution that was sampled
    truncated: bool
    weight_version: int


class Engine(Protocol):
    def load(self, config: EngineConfig) -> None: ...

    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        """Without `use_cache`, nothing that an earlier call computed is reused."""

    def sleep(self) -> None:
        """Gives up the GPU's memory, and with it the weights, until the next refit."""

    def open_link(self, link: Link) -> None: ...

    def begin_refit(self) -> None: ...

    def load_bucket(self, bucket: Bucket) -> None: ...

    def finish_refit(self, version: int, sent: dict[str, int], dtype: torch.dtype) -> list[str]:
        """Returns the names of the tensors that it does not hold with the checksum that was sent."""
