"""One request while the built-in sampler works on it, and the interface of the batches that run it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from nemo_rl_lite.generation.engine import Request, VersionSpan
from nemo_rl_lite.generation.routes import RouteLog

CACHE_TOKENS = 1 << 16  # the most in the KV cache, if every running sequence ran to its limit


@dataclass(eq=False)
class Sequence:
    number: int
    request: Request
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spans: list[VersionSpan] = field(default_factory=list)
    stopped: bool = False  # by a stop token or a stop string
    routes: RouteLog | None = None  # if its request asks for them

    def __post_init__(self) -> None:
        if self.request.routes_from is not None:
            self.routes = RouteLog(self.request.routes_from)

    @property
    def context(self) -> list[int]:
        return self.prompt + self.tokens

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.request.max_new_tokens

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.tokens) >= self.request.max_new_tokens


class Batch(Protocol):
    """Holds the KV cache of the sequences that are running."""

    running: list[Sequence]

    def step(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor]:
        """Drops finished sequences, takes on waiting ones if it has room, and runs one forward pass.

        Returns the sequences that are due a token, which the caller appends, and their logits.
        """
