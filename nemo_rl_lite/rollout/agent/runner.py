"""Runs a user's agent as an episode."""

import asyncio
import copy
from typing import Any

from nemo_rl_lite.cluster.dispatch import Home
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.parsing import ReplyParser
from nemo_rl_lite.rollout.agent.endpoint import Endpoint
from nemo_rl_lite.rollout.agent.history import History
from nemo_rl_lite.rollout.agent.protocol import ApiError, completion_body, read_request
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.requests import Requests
from nemo_rl_lite.rollout.rewards.results import BadResult, as_number
from nemo_rl_lite.utils.event_loop import cancel_all
from nemo_rl_lite.utils.terminal import warn
from nemo_rl_lite.utils.time_limit import TIMED_OUT, Budget
from nemo_rl_lite.workers.functions import CallFailed

REWARD_NAME = "agent"
_MOST_WARNINGS = 16
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "parallel_tool_calls"}  # on any server's sampling


class _Session:
    """Serves one episode's requests."""

    def __init__(self, history: History, budget: Budget, ignored: set[str]) -> None:
        self._history = history
        self._budget = budget
        self._ignored = ignored
        self._latest: dict[bytes, asyncio.Task[Any]] = {}  # by body
        self._tasks: list[asyncio.Task[Any]] = []
        self.failure: Exception | None = None  # of the sampler, which the agent is not to blame for

    async def complete(self, body: bytes, is_retry: bool) -> tuple[dict[str, Any], bool]:
        # A client that gave up waiting gets the first attempt's reply, so that none is trained on unseen.
        if not (is_retry and body in self._latest):
            self._latest[body] = asyncio.ensure_future(self._complete(body))
            self._tasks.append(self._latest[body])
        return await asyncio.shield(self._latest[body])

    async def _complete(self, body: bytes) -> tuple[dict[str, Any], bool]:
        request, messages = read_request(body)
        given = {name for name, value in (request.model_extra or {}).items() if value is not None}
        for name in sorted(given - _WITHOUT_EFFECT - self._ignored)[: max(0, _MOST_WARNINGS - len(self._ignored))]:
            self._ignored.add(name)
            warn(f"the agent's requests set {name[:40]}, which is ignored: policy.generation decides how to sample")
        self._budget.holds += 1
        try:
            return completion_body(request, await self._history.complete(request, messages)), bool(request.stream)
        except ApiError:
            raise
        except Exception as error:
            self.failure = error
            raise ApiError(500, "The sampler failed") from None
        finally:
            self._budget.holds -= 1
            self._budget.restart()

    async def close(self) -> None:
        """Drops the replies that the agent has not waited for."""
        await cancel_all(self._tasks)


class Agent:
    def __init__(self, calls: Calls, text: str) -> None:
        self._calls = calls
        found = calls.find("agent", "agent", text)
        limit = calls.settings.max_concurrent_agents
        self._function = calls.add("agent", "agent", text, found, in_driver=True, max_concurrent=limit)
        self._ignored: set[str] = set()

    def prepare(self, encoder: ChatEncoder, response_template: str | None) -> None:
        self._encoder = encoder
        self._parser = ReplyParser(encoder, response_template)

    async def start(self) -> None:
        self.endpoint = Endpoint()
        await self.endpoint.start(self._calls.settings.agent_host, f"{self._calls.section}.agent_host")

    async def play(self, episode: Episode, requests: Requests, home: Home) -> None:
        """Runs the agent to its end. What it returns, if anything, is the episode's reward."""
        calls = self._calls
        history = History(episode, self._encoder, self._parser, requests, home, calls.settings.turn_limit)
        budget = Budget(self._function.seconds)
        session = _Session(history, budget, self._ignored)
        problem = None
        try:
            with self.endpoint.serving(session.complete) as key:
                arguments = (self.endpoint.base_url, key, copy.deepcopy(episode.prompt.row))
                result = await calls.host.run(calls.call_for(self._function, episode, *arguments), budget)
            self._take(episode, result)
        except CallFailed as failure:
            # An agent need not catch the refusal that ends its episode.
            problem = None if history.is_exhausted else f"failed on {episode.prompt.place}: {failure}"
        except BadResult as error:
            problem = f"on {episode.prompt.place}: {error}"
        finally:
            await session.close()
        if session.failure:
            raise session.failure
        if problem:
            calls.fail(self._function.label, [episode], problem)
        episode.truncated |= history.is_exhausted
        episode.branches = history.branches()
        episode.reward.masked |= not episode.branches

    def _take(self, episode: Episode, result: Any) -> None:
        if result is TIMED_OUT:
            episode.reward.timeouts += 1
            episode.reward.masked = True
        elif result is not None:
            episode.reward.add(REWARD_NAME, as_number(result))
