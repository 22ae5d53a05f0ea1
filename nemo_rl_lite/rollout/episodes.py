"""Samples episodes, of one turn or several, and scores them."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.data.chat.messages import Message, read_messages
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.generation.engine import Completion, Request
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.rewards.functions import TIMED_OUT, Function
from nemo_rl_lite.rollout.rewards.weighted import Reward, WeightedRewards
from nemo_rl_lite.utils.errors import RunError


@dataclass
class Episode:
    prompt: Prompt
    stream: tuple[int, ...]  # names its random numbers
    messages: list[Message]  # the prompt's, and every turn since
    tokens: list[int] = field(default_factory=list)  # all that follow the prompt; sampled ones are kept as sampled
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for the sampled tokens
    turns: int = 0
    truncated: bool = False
    timeouts: int = 0  # of the environment
    weight_version: int = 0
    score: Reward = field(init=False)


def as_group(episodes: Sequence[Episode], advantages: Sequence[float]) -> Group:
    """The episodes share a prompt."""
    values = {
        "advantages": [[advantage] * len(e.logprobs) for e, advantage in zip(episodes, advantages, strict=True)],
        "sampler_logprobs": [episode.logprobs for episode in episodes],
    }
    masks = [episode.sampled for episode in episodes]
    return Group(episodes[0].prompt.ids, [episode.tokens for episode in episodes], masks, separable=True, values=values)


@dataclass(frozen=True)
class Rollouts:
    job: Job
    config: GRPOConfig
    sampler: Sampler
    rewards: WeightedRewards
    environment: Function | None

    def collect(
        self, stream: tuple[int, ...], prompts: Sequence[Prompt], count: int, sampling: Sampling
    ) -> list[list[Episode]]:
        """`count` scored episodes for each prompt."""
        self._seed_users_functions(stream)
        groups = self.sample(stream, prompts, count, sampling)
        episodes = [episode for group in groups for episode in group]
        scores = self.rewards.score([(e.prompt, e.messages[:-1], e.messages[-1]["content"]) for e in episodes])
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score
        return groups

    def sample(
        self, stream: tuple[int, ...], prompts: Sequence[Prompt], count: int, sampling: Sampling, use_cache: bool = True
    ) -> list[list[Episode]]:
        """A request's seed depends on the run's, `stream`, and its place here, and on no process's state."""
        groups = [
            [Episode(prompt, (*stream, index, sample), list(prompt.messages)) for sample in range(count)]
            for index, prompt in enumerate(prompts)
        ]
        running = [episode for group in groups for episode in group]
        while running:
            completions = self.sampler.generate(list(map(self._request, running)), sampling, use_cache)
            for episode, completion in zip(running, completions, strict=True):
                self._add_reply(episode, completion)
            most = self.config.grpo.max_rollout_turns
            running = self._respond([episode for episode in running if episode.turns < most and not episode.truncated])
        return groups

    def _seed_users_functions(self, stream: tuple[int, ...]) -> None:
        """So that a reward or an environment that draws from the global generators repeats too, across a resume."""
        seed = int(np.random.SeedSequence(self.config.grpo.seed, spawn_key=stream).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def _room(self, episode: Episode) -> int:
        return self.job.max_length - len(episode.prompt.ids) - len(episode.tokens)

    def _request(self, episode: Episode) -> Request:
        entropy = np.random.SeedSequence(self.config.grpo.seed, spawn_key=(*episode.stream, episode.turns))
        limit = min(self.config.policy.generation.max_new_tokens, self._room(episode))
        return Request(episode.prompt.ids + episode.tokens, int(entropy.generate_state(1, np.uint64)[0]) >> 1, limit)

    def _add_reply(self, episode: Episode, completion: Completion) -> None:
        episode.tokens += completion.tokens
        episode.sampled += [True] * len(completion.tokens)
        episode.logprobs += completion.logprobs
        episode.turns += 1
        episode.truncated, episode.weight_version = completion.truncated, completion.weight_version
        episode.messages.append({"role": "assistant", "content": self.job.encoder.reply_text(completion.tokens)})

    def _respond(self, episodes: list[Episode]) -> list[Episode]:
        """Lets the environment answer each episode's last reply, and returns those that go on."""
        if self.environment is None:
            return []
        calls = [(e.prompt.place, copy.deepcopy((e.messages, e.prompt.row))) for e in episodes]
        going_on = []
        for episode, response in zip(episodes, self.environment.call_all(calls), strict=True):
            episode.timeouts += response is TIMED_OUT
            if response in (None, [], TIMED_OUT):
                continue
            added, ids = self._encode_response(episode, response)
            episode.truncated = len(ids) >= self._room(episode)
            if not episode.truncated:
                episode.messages += added
                episode.tokens += ids
                episode.sampled += [False] * len(ids)
                going_on.append(episode)
        return going_on

    def _encode_response(self, episode: Episode, response: Any) -> tuple[list[Message], list[int]]:
        assert self.environment
        try:
            added = read_messages(response, "response", role_of_text="user")
            ids = self.job.encoder.ids_between_replies(episode.messages[:-1], added, episode.prompt.tools)
        except BadExample as problem:
            raise RunError(f"{self.environment.label} on {episode.prompt.place}: {problem}") from None
        # The template closes the reply, which the model may have done itself.
        stops = self.job.encoder.stop_ids
        closed = [index + 1 for index, token in enumerate(ids) if token in stops and episode.tokens[-1] in stops]
        return added, ids[closed[0] :] if closed else ids
