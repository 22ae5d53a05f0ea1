"""Feeds requests to the engines as they have room, with a thread for each engine."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.generation.engine import Completion, Engine, Progress, Request

_CALLS_AHEAD = 2  # so that an engine never waits for its next call
_MOST_TAKEN = 128  # requests at once, before the engine says whether it has room for more
_CLOSING_SECONDS = 5


@dataclass(eq=False)
class Home:
    """The replica that some requests all go to, so that they meet its prefix cache. The first with room becomes it."""

    replica: int | None = None


class _Job(NamedTuple):
    request: Request
    future: Future[Completion]


@dataclass
class _Replica:
    index: int
    engine: WorkerGroup[Engine]
    unsent: list[_Job] = field(default_factory=list)
    sent: dict[int, Future[Completion]] = field(default_factory=dict)  # by number
    calls: deque[tuple[Callable[[], list[Progress]], int]] = field(default_factory=deque)  # with their new requests
    waiting: int = 0  # in the engine, at its last report
    is_idle: bool = True

    @property
    def load(self) -> int:
        return len(self.unsent) + len(self.sent)

    @property
    def has_backlog(self) -> bool:
        return bool(self.waiting or any(count for _, count in self.calls))


class Dispatcher:
    def __init__(self, engines: WorkerGroup[Engine]) -> None:
        self.sampled_tokens = 0
        self._replicas = [_Replica(index, engines.member(index)) for index in range(engines.size)]
        self._homeless: dict[Home, list[_Job]] = {}  # in order of arrival
        self._homeless_count = 0
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._starts_requests = True
        self._advances = True
        self._is_closed = False
        self._threads = [threading.Thread(target=self._serve, args=(own,), daemon=True) for own in self._replicas]
        for thread in self._threads:
            thread.start()

    def submit(self, requests: Sequence[Request], homes: Sequence[Home]) -> list[Future[Completion]]:
        jobs = [_Job(request, Future()) for request in requests]
        with self._changed:
            for job, home in zip(jobs, homes, strict=True):
                job.future.set_running_or_notify_cancel()  # it cannot be cancelled, so it can always be completed
                replica = 0 if len(self._replicas) == 1 else home.replica
                if replica is None:
                    self._homeless.setdefault(home, []).append(job)
                    self._homeless_count += 1
                else:
                    self._replicas[replica].unsent.append(job)
            self._changed.notify_all()
        return [job.future for job in jobs]

    @contextmanager
    def paused(self, in_flight: bool) -> Iterator[None]:
        """Leaves the engines to the caller. Unless `in_flight`, the requests that they have are finished first."""
        with self._changed:
            self._starts_requests = False
            self._advances = not in_flight
            self._changed.wait_for(lambda: all(replica.is_idle for replica in self._replicas))
        try:
            yield
        finally:
            with self._changed:
                self._starts_requests = True
                self._advances = True
                for replica in self._replicas:
                    replica.is_idle = replica.is_idle and not replica.sent
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._starts_requests = False
            self._advances = False
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)  # one that waits for a frozen engine ends when that is killed

    def _adopt(self, replica: _Replica) -> None:
        """Gives homeless requests to a replica that has room, up to an even share of all that is unfinished."""
        if replica.has_backlog:
            return
        share = math.ceil((self._homeless_count + sum(other.load for other in self._replicas)) / len(self._replicas))
        while self._homeless and replica.load < share and len(replica.unsent) < _MOST_TAKEN:
            home = next(iter(self._homeless))
            home.replica = replica.index
            jobs = self._homeless.pop(home)
            self._homeless_count -= len(jobs)
            replica.unsent += jobs

    def _next_call(self, replica: _Replica) -> dict[int, Request] | None:
        """Returns the new requests for the engine's next call, or None if it is not to be called now."""
        requests = {}
        if self._starts_requests:
            self._adopt(replica)
            for job in replica.unsent:
                number = next(self._numbers)
                requests[number] = job.request
                replica.sent[number] = job.future
            replica.unsent.clear()
        return requests if replica.sent and self._advances else None

    def _serve(self, replica: _Replica) -> None:
        while True:
            with self._changed:
                requests = self._next_call(replica)
                was_idle = replica.is_idle
                replica.is_idle = requests is None and not replica.calls
                if replica.is_idle:
                    if not was_idle:
                        self._changed.notify_all()
                    if self._is_closed:
                        return
                    self._changed.wait()
                    continue
            try:
                if requests is not None:
                    replica.calls.append((replica.engine.submit(Engine.advance, requests), len(requests)))
                if requests is None or len(replica.calls) == _CALLS_AHEAD:
                    wait, _ = replica.calls.popleft()
                    self._deliver(replica, wait()[0])
            except BaseException as error:  # it is raised wherever a request is awaited
                self._fail(replica, error)

    def _deliver(self, replica: _Replica, progress: Progress) -> None:
        with self._changed:
            replica.waiting = progress.waiting
            self.sampled_tokens += progress.tokens
            for number, completion in progress.finished.items():
                if number in replica.sent:  # or else it was failed earlier
                    # Copies, since the arrays may be views that keep all of Ray's message in its store.
                    replica.sent.pop(number).set_result(completion.copy())
            if self._homeless:
                self._changed.notify_all()

    def _fail(self, replica: _Replica, error: BaseException) -> None:
        with self._changed:
            for future in replica.sent.values():
                future.set_exception(error)
            replica.sent.clear()
            replica.calls.clear()
            replica.waiting = 0
