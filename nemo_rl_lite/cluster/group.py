"""A group of workers, wherever they run. Calls name a method itself, so that mypy checks their arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nemo_rl_lite.workers.functions import FunctionRunner, Functions

StartPool = Callable[[Functions, int], FunctionRunner]  # starts that many reward workers
Worker = TypeVar("Worker")
Own = TypeVar("Own")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Launch:
    """What a run asks of the cluster beside its config."""

    shared_folders: tuple[Path, ...] = ()  # they exist, and every node must be able to read and write them
    restarting: bool = False  # after a lost worker, missing nodes are awaited instead of refused


FIRST_LAUNCH = Launch()


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[tuple[Any, ...]]  # for each rank
    kwargs: dict[str, Any]
    is_method: bool = True  # it is then looked up by name, so that a subclass's version runs


class WorkerGroup(ABC, Generic[Worker]):
    size: int
    per_node: int  # consecutive ranks share a node
    on_gpus: bool

    @abstractmethod
    def start(self, call: Call) -> Callable[[], list[Any]]:
        """Starts a call on every worker, and returns a function that waits for the results."""

    @abstractmethod
    def member(self, rank: int) -> "WorkerGroup[Worker]":
        """Returns a group of that worker alone, which a thread may call while others call other members."""

    def submit(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Callable[[], list[Result]]:
        """Starts a method on every worker, and returns a function that waits for the results."""
        return self.start(Call(method, [args] * self.size, kwargs))

    def call(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Calls a method on every worker, and returns the results by rank."""
        wait = self.submit(method, *args, **kwargs)
        return wait()

    def submit_each(
        self,
        method: Callable[Concatenate[Worker, Own, Arguments], Result],
        each: Sequence[Own],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Callable[[], list[Result]]:
        """Like `submit`, with `each[rank]` as the method's first argument."""
        return self.start(Call(method, [(own, *args) for own in each], kwargs))

    def scatter(
        self,
        method: Callable[Concatenate[Worker, Own, Arguments], Result],
        each: Sequence[Own],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Calls a method on every worker, with `each[rank]` as its first argument."""
        wait = self.submit_each(method, each, *args, **kwargs)
        return wait()

    def apply(
        self,
        function: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Calls `function(worker, ...)` in every worker's process."""
        wait = self.start(Call(function, [args] * self.size, kwargs, is_method=False))
        return wait()
