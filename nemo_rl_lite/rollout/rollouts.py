"""Runs a rollout. Each episode goes on by itself, and is rewarded as soon as it ends."""

import asyncio
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl_lite.cluster.dispatch import Home
from nemo_rl_lite.cluster.group import StartPool
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.agent import runner
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.dialogue import Dialogue
from nemo_rl_lite.rollout.episodes import Episode, Stream, share_prompt_routes
from nemo_rl_lite.rollout.requests import Requests
from nemo_rl_lite.rollout.rewards.weighted import WeightedRewards
from nemo_rl_lite.utils.event_loop import all_of, run_until
from nemo_rl_lite.utils.terminal import say

FIRST_REPORT_SECONDS = 15  # of a rollout's progress. Later ones come ever more rarely


@dataclass(frozen=True)
class RolloutPlan:
    """Says what to sample."""

    title: str  # in its reports of progress
    stream: Stream  # its seeds depend on the run's and on this alone
    prompts: Sequence[Prompt]
    count: int  # episodes for each
    sampling: Sampling
    steps_taken: int = 0  # as rewards of TRL's form are told
    kept_texts: int = sys.maxsize  # episodes that keep their messages once they are rewarded: each prompt's first, ...
    is_rewarded: bool = True
    uses_cache: bool = True  # the engines', of prefixes from earlier rollouts
    keeps_routes: bool = False  # the experts that the sampler chose


class Rollouts:
    """Samples and rewards episodes. A run calls `prepare` once, and `start` and `stop` with its workers."""

    def __init__(self, settings: RolloutSettings, section: str) -> None:
        self._settings = settings
        self._calls = Calls(settings, section)
        self.rewards = WeightedRewards(self._calls)
        self.player = runner.Agent(self._calls, settings.agent) if settings.agent else Dialogue(self._calls)
        self.lockstep = False  # see `Requests`

    def prepare(self, encoder: ChatEncoder, response_template: str | None, max_length: int, last_step: int) -> None:
        self.player.prepare(encoder, response_template)
        self._max_length = max_length
        self._last_step = last_step

    def start(self, sampler: Sampler, policy: Model, start_pool: StartPool | None, samples_per_step: int) -> None:
        self.sampler = sampler
        self.rewards.load_models(policy)
        self._calls.start(start_pool, samples_per_step)
        if isinstance(self.player, runner.Agent):
            run_until(self.player.start())

    def stop(self) -> None:
        if isinstance(self.player, runner.Agent):
            run_until(self.player.endpoint.stop())

    async def run(self, plan: RolloutPlan) -> list[list[Episode]]:
        """Returns a group of episodes for each prompt."""
        salt = None if plan.uses_cache else uuid.uuid4().hex
        requests = Requests(
            self.sampler, self._settings.seed, self._max_length, plan.sampling, salt, self.lockstep, plan.keeps_routes
        )
        groups = [
            [Episode(prompt, (*plan.stream, index, sample), list(prompt.messages)) for sample in range(plan.count)]
            for index, prompt in enumerate(plan.prompts)
        ]
        unfinished = {episode for group in groups for episode in group}
        reporting = asyncio.ensure_future(self._report_progress(plan.title, unfinished))
        try:
            await all_of(
                self._run_group(plan, index, group, requests, unfinished) for index, group in enumerate(groups)
            )
        finally:
            reporting.cancel()
        everything = [episode for group in groups for episode in group]
        if plan.is_rewarded and self.rewards.has_models:
            await self.rewards.score_with_models(list(filter(_awaits_rewards, everything)))
        for episode in everything:
            self.rewards.finish(episode)
        return groups

    async def _run_group(
        self, plan: RolloutPlan, index: int, group: list[Episode], requests: Requests, unfinished: set[Episode]
    ) -> None:
        home = Home()

        async def run_episode(episode: Episode) -> None:
            await self.player.play(episode, requests, home)
            if plan.is_rewarded and _awaits_rewards(episode):
                await self.rewards.score_episode(episode)
            unfinished.remove(episode)

        await all_of(map(run_episode, group))
        if plan.keeps_routes:
            share_prompt_routes(group)
        if plan.is_rewarded:
            await self.rewards.score_group(list(filter(_awaits_rewards, group)), plan.steps_taken, self._last_step)
        for sample, episode in enumerate(group):
            # A large rollout's texts take more memory than its tokens.
            if sample * len(plan.prompts) + index >= plan.kept_texts and not self.rewards.has_models:
                episode.messages = []

    async def _report_progress(self, title: str, unfinished: set[Episode]) -> None:
        total = len(unfinished)
        started = time.monotonic()
        tokens_before = self.sampler.dispatcher.sampled_tokens
        while True:
            await asyncio.sleep(max(FIRST_REPORT_SECONDS, (time.monotonic() - started) / 4))
            seconds = time.monotonic() - started
            rate = (self.sampler.dispatcher.sampled_tokens - tokens_before) / seconds
            done = total - len(unfinished)
            say(f"{title}: {done} of {total} episodes after {seconds:.0f} s, at about {rate:,.0f} tokens a second")


def _awaits_rewards(episode: Episode) -> bool:
    return not episode.reward.masked and runner.REWARD_NAME not in episode.reward.parts
