"""Carries the requests of a rollout's episodes to the sampler."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from nemo_rl_lite.batch import Tokens
from nemo_rl_lite.cluster.dispatch import Home
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.generation.engine import Completion, Request
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.episodes import Stream


class _Pending(NamedTuple):
    stream: Stream
    request: Request
    home: Home
    answer: asyncio.Future[Completion]


def _pass_on(answer: asyncio.Future[Completion], outcome: Future[Completion]) -> None:
    error = outcome.exception()
    if answer.cancelled():
        return
    if error:
        answer.set_exception(error)
    else:
        answer.set_result(outcome.result())


class Requests:
    """Sends each request as soon as it is made, together with those that are made at the same moment.

    In `lockstep`, it instead waits until every running episode has made one. Batches then do not depend on timing,
    which is what lets a sampler that is not batch-invariant repeat its bits.
    """

    def __init__(
        self,
        sampler: Sampler,
        seed: int,
        max_length: int,
        sampling: Sampling,
        cache_salt: str | None,
        lockstep: bool,
        keeps_routes: bool = False,
    ) -> None:
        self._sampler = sampler
        self._seed = seed
        self.max_length = max_length
        self._sampling = sampling
        self._cache_salt = cache_salt
        self._lockstep = lockstep
        self._keeps_routes = keeps_routes
        self._loop = asyncio.get_running_loop()
        self._running = 0
        self._pending: list[_Pending] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts an episode as running for the length of the block."""
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._loop.call_soon(self._send)

    def generate(
        self,
        stream: Stream,
        home: Home,
        ids: Tokens,
        max_tokens: int | None = None,
        stop_strings: Sequence[str] = (),
        known_routes: int = 0,
    ) -> asyncio.Future[Completion]:
        """Samples a reply. Its seed depends on the run's and on `stream` alone.

        `known_routes` counts the first tokens whose routes the caller has from earlier replies.
        """
        entropy = np.random.SeedSequence(self._seed, spawn_key=stream)
        seed = int(entropy.generate_state(1, np.uint64)[0]) >> 1  # engines take a signed one
        limit = min(self._sampler.generation.max_new_tokens, self.max_length - len(ids), max_tokens or self.max_length)
        prompt = np.asarray(ids, np.int32)
        routes_from = known_routes if self._keeps_routes else None
        request = Request(prompt, seed, limit, self._sampling, stop_strings, self._cache_salt, routes_from)
        self._pending.append(_Pending(stream, request, home, self._loop.create_future()))
        self._loop.call_soon(self._send)
        return self._pending[-1].answer

    def _send(self) -> None:
        if not self._pending or (self._lockstep and len(self._pending) < self._running):
            return
        batch = sorted((one for one in self._pending if not one.answer.cancelled()), key=lambda one: one.stream)
        self._pending = []
        requests = [one.request for one in batch]
        if self._lockstep:
            outcomes = self._sampler.submit_evenly(requests)
        else:
            outcomes = self._sampler.dispatcher.submit(requests, [one.home for one in batch])
        for one, outcome in zip(batch, outcomes, strict=True):
            outcome.add_done_callback(functools.partial(self._wake, one.answer))

    def _wake(self, answer: asyncio.Future[Completion], outcome: Future[Completion]) -> None:
        self._loop.call_soon_threadsafe(_pass_on, answer, outcome)
