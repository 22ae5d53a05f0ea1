"""Calls a run's rewards, tools, environment and agent, wherever each runs, and decides what a failure costs."""

import os
import threading
import zlib
from collections.abc import Collection, Sequence
from typing import Any

from nemo_rl_lite.cluster.group import StartPool
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.utils.errors import InputError, RewardError
from nemo_rl_lite.utils.terminal import say, warn
from nemo_rl_lite.utils.user_code import Kind, find_function
from nemo_rl_lite.workers.functions import Function, FunctionCall, FunctionHost, FunctionRunner

# The math reward takes milliseconds a sample, so workers of its own pay only for many samples and on many cores.
_SAMPLES_FOR_MATH_WORKERS = 1024
_CORES_FOR_A_MATH_WORKER = 4
_MOST_MATH_WORKERS = 8


class Calls:
    """Holds the functions that a run's config names. `section` is where that has their keys."""

    def __init__(self, settings: RolloutSettings, section: str) -> None:
        if threading.current_thread() is not threading.main_thread():  # only it receives signals
            raise InputError(
                f"{section}.rewards needs the main thread to enforce reward_timeout_seconds; start the run there"
            )
        self.settings = settings
        self.section = section
        self._functions: dict[str, Function] = {}
        self._in_driver: set[str] = set()
        self._has_warned: set[str] = set()

    def find(self, kind: Kind, key: str, text: str, builtin: Collection[str] = ()) -> Any:
        """Returns the user's function that `text` names under a key of the section."""
        return find_function(kind, f"{self.section}.{key}", text, builtin)

    def add(self, kind: Kind, key: str, text: str, function: Any, in_driver: bool = False, **options: Any) -> Function:
        options.setdefault("seconds", self.settings.reward_timeout_seconds)
        added = Function(kind, f"{self.section}.{key}", text, function, **options)
        self._functions[added.label] = added
        if in_driver:
            self._in_driver.add(added.label)
        return added

    def start(self, start_pool: StartPool | None, samples_per_step: int) -> None:
        """Starts the reward workers, if there are to be any."""
        self.host = FunctionHost(self._functions, uses_threads=True)
        self._runners: dict[str, FunctionRunner] = dict.fromkeys(self._functions, self.host)
        pooled = {label: function for label, function in self._functions.items() if label not in self._in_driver}
        size = self.settings.reward_workers
        reason = "as asked"
        if not size and samples_per_step >= _SAMPLES_FOR_MATH_WORKERS:
            pooled = {label: function for label, function in pooled.items() if function.text == "math"}
            size = min(_MOST_MATH_WORKERS, len(os.sched_getaffinity(0)) // _CORES_FOR_A_MATH_WORKER)
            reason = f"since a step has {samples_per_step} samples"
        if start_pool and pooled and size:
            say(f"Reward workers: {size} for {', '.join(function.text for function in pooled.values())}, {reason}")
            self._runners |= dict.fromkeys(pooled, start_pool(pooled, size))

    def call_for(self, function: Function, episode: Episode, *args: Any, **options: Any) -> FunctionCall:
        """Describes a call. Its seed is the episode's and the turn's, so that what it draws repeats across a resume."""
        name = function.text.rpartition(":")[2]
        seed = zlib.crc32(repr((self.settings.seed, episode.stream, episode.turns, episode.tool_calls, name)).encode())
        return FunctionCall(function.label, seed, args, **options)

    async def run(self, call: FunctionCall) -> Any:
        """Returns the call's result or TIMED_OUT, or raises CallFailed."""
        return await self._runners[call.label].run(call)

    def fail(self, label: str, episodes: Sequence[Episode], problem: str) -> None:
        """Stops the run or masks the episodes, as `on_reward_error` says."""
        key = f"{self.section}.on_reward_error"
        if self.settings.on_reward_error == "stop":
            raise RewardError(f"{label} {problem}. With {key}=skip such a sample is masked, and the run goes on")
        for episode in episodes:
            episode.reward.masked = True
        if label not in self._has_warned:
            self._has_warned.add(label)
            warn(f"{label} {problem}. Such samples are masked, as {key}=skip, and train/masked_samples counts them")
