"""Runs users' functions in Ray actors, and replaces one that hangs or dies. Import this only inside a `ray_session`."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from nemo_rl_lite.utils.errors import InputError, ReportedError, WorkerLost, summarize
from nemo_rl_lite.utils.time_limit import TIMED_OUT, Budget
from nemo_rl_lite.workers.functions import CallFailed, FunctionCall, Functions

GRACE_SECONDS = 2  # past its limit, a call that its worker could not interrupt is ended with that worker
_CRASH = "its reward worker died, as after a crash in compiled code, SIGKILL or running out of memory"


def _as_future(reference: Any) -> asyncio.Future[Any]:
    """Returns a future of a call's result. Cancelling it spares Ray's own, which Ray will still complete."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def relay(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            outcome.set_result(done.result())
        else:
            outcome.set_exception(error)

    reference.future().add_done_callback(relay)
    return asyncio.wrap_future(outcome)


class _Worker:
    def __init__(self, start_actor: Callable[[], Any], functions: Functions) -> None:
        self._start_actor = start_actor
        self._functions = functions
        self.in_use = asyncio.Lock()
        self.start()

    def start(self) -> None:
        self.actor = self._start_actor()
        self.loading: Any = self.actor.load.remote(self._functions)
        self.instances: set[int] = set()

    def replace(self) -> None:
        ray.kill(self.actor)
        self.start()

    async def run(self, call: FunctionCall) -> Any:
        if self.loading:
            await _as_future(self.loading)  # not under the call's time limit
            self.loading = None
        budget = Budget(self._functions[call.label].seconds + GRACE_SECONDS)
        running = _as_future(self.actor.run.remote(call))
        result = await budget.wait_for(running)
        if running.cancelled():
            self.replace()
        return result


class RayFunctionPool:
    """Implements `FunctionRunner` with reward workers. An instance of a class stays in the worker that made it."""

    def __init__(self, start_actor: Callable[[int], Any], functions: Functions, size: int) -> None:
        portable = {label: function.for_worker() for label, function in functions.items()}
        self._admission = asyncio.Semaphore(size)
        try:
            self._workers = [_Worker(functools.partial(start_actor, index), portable) for index in range(size)]
            ray.get([worker.loading for worker in self._workers])
        except (RayError, TypeError) as error:  # the latter if a registered function cannot be pickled
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise InputError(
                f"a reward worker cannot load the functions: {summarize(cause)}. Name each as file.py:function, in a "
                "file that every node sees"
            ) from None

    async def run(self, call: FunctionCall) -> Any:
        """Returns the call's result or TIMED_OUT, or raises CallFailed."""
        async with self._admission:
            worker = self._choose(call)
            async with worker.in_use:
                if call.method and call.instance not in worker.instances:  # it was lost with an earlier worker
                    return TIMED_OUT
                result = await self._run_on(worker, call)
                if call.instance is not None and not call.method:
                    worker.instances.add(call.instance)
                if call.method == "close":
                    worker.instances -= {call.instance}
                return result

    def _choose(self, call: FunctionCall) -> _Worker:
        holders = [worker for worker in self._workers if call.instance in worker.instances]
        return min(holders or self._workers, key=lambda worker: (worker.in_use.locked(), len(worker.instances)))

    async def _run_on(self, worker: _Worker, call: FunctionCall) -> Any:
        """Tries once more after a worker's death, for which the call may not be to blame."""
        for _ in range(2):
            try:
                return await worker.run(call)
            except RayTaskError as error:
                if isinstance(error.cause, CallFailed | ReportedError):
                    raise error.cause from None
                raise CallFailed(f"its result cannot leave its reward worker: {summarize(error.cause)}") from None
            except RayActorError:
                worker.replace()
                if call.method:
                    return TIMED_OUT
            except RayError as error:
                raise WorkerLost(f"a reward worker is lost: {summarize(error)}") from None
        raise CallFailed(_CRASH)
