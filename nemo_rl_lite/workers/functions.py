"""Runs rewards, tools, environments and agents under a time limit, in the driver or in a reward worker.

It imports little, so that a reward worker starts at once.
"""

import asyncio
import functools
import inspect
import os
import random
import signal
import sys
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nemo_rl_lite.utils.event_loop import run_until
from nemo_rl_lite.utils.time_limit import TIMED_OUT, Budget, call_in_thread, call_within
from nemo_rl_lite.utils.user_code import Kind, describe_failure, find_function


class CallFailed(Exception):
    """A user's function raised an error, or took its worker down. The message describes that."""


@dataclass(frozen=True)
class Function:
    """A user's function or class, or a built-in one, and how to call it."""

    kind: Kind
    key: str  # of the config, such as "grpo.rewards"
    text: str  # that names it there
    function: Any
    seconds: float
    adapter: Callable[[Any], Any] | None = None  # wraps it, in the process where it runs
    max_concurrent: int = 64  # calls, if it is async or runs in threads

    @property
    def label(self) -> str:
        return f"{self.key}: {self.text}"

    def for_worker(self) -> "Function":
        """Returns a form that travels. A file is imported again there, since its globals may not be picklable."""
        file, _, name = self.text.rpartition(":")
        if not file.endswith(".py"):
            return self
        return replace(self, function=f"{Path(file).expanduser().absolute()}:{name}")


Functions = Mapping[str, Function]  # by label


@dataclass(frozen=True)
class FunctionCall:
    label: str
    seed: int  # for the global random generators
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    instance: int | None = None  # of a class: the call with no `method` makes it, and "close" ends it
    method: str | None = None


class FunctionRunner(Protocol):
    async def run(self, call: FunctionCall) -> Any:
        """Returns the call's result or TIMED_OUT, or raises CallFailed."""


class _Generators:
    """Gives a call the global random generators to itself, so that its draws do not depend on the order of calls."""

    def __init__(self, seed: int) -> None:
        self._torch = sys.modules.get("torch")
        random.seed(seed)
        np.random.seed(seed)
        if self._torch:
            self._torch.default_generator.manual_seed(seed)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lets other calls use them during the block."""
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_state = self._torch.get_rng_state() if self._torch else None
        yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if self._torch:
            self._torch.set_rng_state(torch_state)


@types.coroutine
def _in_steps(awaitable: Awaitable[Any], budget: Budget, seed: int) -> Generator[Any, Any, Any]:
    """Awaits, with each stretch between two awaits under the time limit, so that blocking code is interrupted too."""
    generators = _Generators(seed)
    steps = awaitable.__await__()
    resume: Callable[[], Any] = functools.partial(steps.send, None)
    while True:
        started = time.monotonic()
        try:
            awaited = call_within(max(budget.left, 0.01), resume)
        except StopIteration as stop:
            return stop.value
        if awaited is TIMED_OUT:
            return TIMED_OUT
        budget.charge(time.monotonic() - started)
        with generators.lent():
            try:
                resume = functools.partial(steps.send, (yield awaited))
            except BaseException as error:  # such as its cancellation
                resume = functools.partial(steps.throw, error)


@contextmanager
def _describing_failure(function: Function) -> Iterator[None]:
    try:
        yield
    except CallFailed:
        raise
    except (Exception, SystemExit) as error:
        raise CallFailed(describe_failure(error, function.function)) from error


@functools.cache
def _let_children_be_terminated() -> None:
    """Stops a process that a function forks from inheriting our handler of SIGTERM, which only takes note of it."""
    os.register_at_fork(after_in_child=_restore_sigterm)


def _restore_sigterm() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if getattr(handler, "__module__", "").startswith(("nemo_rl_lite", "ray")):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class FunctionHost:
    """Runs calls in this process, on the main thread's event loop.

    Plain rewards and environments run in that thread, one at a time. With `uses_threads`, plain tools and agents each
    get a thread, since they mostly wait.
    """

    def __init__(self, functions: Functions, uses_threads: bool) -> None:
        _let_children_be_terminated()
        self._functions = functions
        self._threaded_kinds = ("tool", "agent") if uses_threads else ()
        self._callables = {
            label: function.adapter(function.function) if function.adapter else function.function
            for label, function in functions.items()
        }
        self._slots = {label: asyncio.Semaphore(function.max_concurrent) for label, function in functions.items()}
        self._instances: dict[int, Any] = {}

    def _target(self, call: FunctionCall) -> Callable[..., Any]:
        if call.instance is None or call.method is None:
            return self._callables[call.label]
        if call.method == "close":
            return getattr(self._instances.pop(call.instance, None), "close", lambda: None)
        return getattr(self._instances[call.instance], call.method)

    async def run(self, call: FunctionCall, budget: Budget | None = None) -> Any:
        """Returns the call's result or TIMED_OUT, or raises CallFailed."""
        function = self._functions[call.label]
        bound = functools.partial(self._target(call), *call.args, **call.kwargs)

        def start() -> Any:
            with _describing_failure(function):
                return bound()

        async def finish(awaitable: Awaitable[Any], budget: Budget) -> Any:
            with _describing_failure(function):
                return await _in_steps(awaitable, budget, call.seed)

        budget = budget or Budget(function.seconds)
        async with self._slots[call.label]:
            budget.restart()
            if function.kind in self._threaded_kinds and not inspect.iscoroutinefunction(function.function):
                result = await call_in_thread(budget, start)
            else:
                _Generators(call.seed)
                result = call_within(function.seconds, start)
            if inspect.isawaitable(result):
                result = await budget.wait_for(asyncio.ensure_future(finish(result, budget)))
        if call.instance is not None and call.method is None and result is not TIMED_OUT:
            self._instances[call.instance] = result
            return None
        return result


class FunctionWorker:
    """A reward worker: a Ray actor that runs one call at a time."""

    def load(self, functions: Functions) -> None:
        loaded = dict(functions)
        for label, function in functions.items():
            if isinstance(function.function, str):
                loaded[label] = replace(
                    function, function=find_function(function.kind, function.key, function.function)
                )
        self._host = FunctionHost(loaded, uses_threads=False)

    def run(self, call: FunctionCall) -> Any:
        return run_until(self._host.run(call))
