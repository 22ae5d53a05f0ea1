"""Lets a user's function, or an instance of a class for each episode, answer the model's replies."""

import asyncio
import copy
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Any

from nemo_rl_lite.data.chat.messages import Message, read_messages
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.rewards.results import BadResult, as_number
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.time_limit import TIMED_OUT
from nemo_rl_lite.workers.functions import CallFailed

REWARD_NAME = "environment"


async def _to_its_end(awaitable: Awaitable[Any]) -> None:
    """Awaits, and puts off any cancellation until that is done."""
    task = asyncio.ensure_future(awaitable)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    task.result()
    if cancellation:
        raise cancellation


class Environment:
    def __init__(self, calls: Calls, text: str) -> None:
        self._calls = calls
        found = calls.find("environment", "environment", text)
        self._function = calls.add("environment", "environment", text, found)
        self.label = self._function.label
        self.has_state = inspect.isclass(found)
        if self.has_state and not callable(getattr(found, "step", None)):
            raise InputError(f"{self.label} is a class, and needs a method step(self, messages)")
        self._numbers = itertools.count()
        self._instances: dict[Episode, int] = {}

    async def _call(self, episode: Episode, *args: Any, method: str | None = None) -> Any:
        """Returns the result, or None after a failure that does not stop the run."""
        instance = self._instances.get(episode)
        call = self._calls.call_for(self._function, episode, *copy.deepcopy(args), instance=instance, method=method)
        try:
            result = await self._calls.run(call)
        except CallFailed as failure:
            self._calls.fail(self.label, [episode], f"failed on {episode.prompt.place}: {failure}")
            return None
        if result is not TIMED_OUT:
            return result
        episode.reward.timeouts += 1
        if self.has_state and method != "close":  # its own rewards are then incomplete
            episode.reward.masked = True
        return None

    @asynccontextmanager
    async def serving(self, episode: Episode) -> AsyncIterator[None]:
        """Makes the episode's instance, and closes it however the block ends."""
        if not self._calls.settings.rewards:  # or an episode that earns nothing would be masked, and teach nothing
            episode.reward.add(REWARD_NAME, 0.0)
        if not self.has_state:
            yield
            return
        self._instances[episode] = next(self._numbers)
        try:
            await self._call(episode, episode.prompt.row)
            yield
        finally:
            await _to_its_end(self._call(episode, method="close"))
            del self._instances[episode]

    async def respond(self, episode: Episode) -> list[Message]:
        """Returns the messages that answer the last reply, or none to end the episode. It may add to the reward."""
        if self.has_state:
            response = await self._call(episode, episode.messages, method="step")
        else:
            response = await self._call(episode, episode.messages, episode.prompt.row)
        try:
            if isinstance(response, tuple) and len(response) == 2:
                response, reward = response
                episode.reward.add(REWARD_NAME, as_number(reward))
            return [] if response is None or response == [] else read_messages(response, "response", "user")
        except (BadExample, BadResult) as problem:
            self._calls.fail(self.label, [episode], f"on {episode.prompt.place}: {problem}")
            return []
