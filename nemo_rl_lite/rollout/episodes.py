"""Samples episodes, of one turn or several, and rewards them."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message, read_messages
from nemo_rl_lite.data.chat.responses import response_ids
from nemo_rl_lite.data.readers.rows import BadExample, size_of
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.generation.engine import Completion, Request
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.rewards.functions import TIMED_OUT, Function
from nemo_rl_lite.rollout.rewards.weighted import Reply, Reward, WeightedRewards
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.user_code import find_function

SAMPLER_LOGPROBS = "sampler_logprobs"  # a key of `Group.values`
MAX_RESPONSE_CHARACTERS = 1 << 20  # from an environment; tokenizing takes hundreds of bytes for each
Stream = tuple[int, ...]  # names a stream of random numbers, within the run's seed


@dataclass
class Episode:
    prompt: Prompt
    stream: Stream
    messages: list[Message]  # the prompt's, and every turn since
    tokens: list[int] = field(default_factory=list)  # all that follow the prompt; sampled ones are kept as sampled
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for the sampled tokens
    opened_reasoning: str = ""  # the tag of a block that the last reply's prompt left open
    turns: int = 0
    truncated: bool = False
    timeouts: int = 0  # of the environment
    weight_version: int = 0
    reward: Reward = field(init=False)

    @property
    def last_reply(self) -> Reply:
        return Reply(self.prompt, self.messages[:-1], self.messages[-1]["content"], self.opened_reasoning)


def as_group(episodes: Sequence[Episode]) -> Group:
    """Makes a group of one prompt's episodes, in which the sampled tokens are scored."""
    return Group(
        prompt=episodes[0].prompt.ids,
        continuations=[episode.tokens for episode in episodes],
        masks=[episode.sampled for episode in episodes],
        separable=True,
        values={SAMPLER_LOGPROBS: [episode.logprobs for episode in episodes]},
    )


def find_environment(settings: RolloutSettings, section: str) -> Function | None:
    if settings.environment is None:
        return None
    key = f"{section}.environment"
    function = find_function("environment", key, settings.environment)
    return Function(f"{key}: {settings.environment}", function, settings.reward_timeout_seconds)


@dataclass(frozen=True)
class Rollouts:
    settings: RolloutSettings
    sampler: Sampler
    encoder: ChatEncoder
    max_length: int
    rewards: WeightedRewards
    environment: Function | None

    def sample(
        self, stream: Stream, prompts: Sequence[Prompt], count: int, sampling: Sampling, use_cache: bool = True
    ) -> list[list[Episode]]:
        """Samples `count` episodes for each prompt. Their seeds depend on the run's and on `stream` alone."""
        self._seed_global_generators(stream)
        groups = [
            [Episode(prompt, (*stream, index, sample), list(prompt.messages)) for sample in range(count)]
            for index, prompt in enumerate(prompts)
        ]
        running = [episode for group in groups for episode in group]
        while running:
            requests = [self._request(episode) for episode in running]
            completions = self.sampler.generate(requests, sampling, use_cache)
            for episode, completion in zip(running, completions, strict=True):
                self._add_reply(episode, completion)
            running = self._respond([episode for episode in running if self._may_continue(episode)])
        return groups

    def reward(self, groups: list[list[Episode]]) -> None:
        """Sets each episode's reward."""
        episodes = [episode for group in groups for episode in group]
        replies = [episode.last_reply for episode in episodes]
        for episode, reward in zip(episodes, self.rewards.score(replies), strict=True):
            episode.reward = reward

    def _seed_global_generators(self, stream: Stream) -> None:
        """Makes a reward or an environment that draws from them repeat too, across a resume."""
        entropy = np.random.SeedSequence(self.settings.seed, spawn_key=stream)
        seed = int(entropy.generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def _may_continue(self, episode: Episode) -> bool:
        return episode.turns < self.settings.max_rollout_turns and not episode.truncated

    def _room(self, episode: Episode) -> int:
        return self.max_length - len(episode.prompt.ids) - len(episode.tokens)

    def _request(self, episode: Episode) -> Request:
        entropy = np.random.SeedSequence(self.settings.seed, spawn_key=(*episode.stream, episode.turns))
        seed = int(entropy.generate_state(1, np.uint64)[0]) >> 1  # engines take a signed one
        limit = min(self.sampler.generation.max_new_tokens, self._room(episode))
        return Request(episode.prompt.ids + episode.tokens, seed, limit)

    def _add_reply(self, episode: Episode, completion: Completion) -> None:
        episode.opened_reasoning = self.encoder.opened_reasoning(episode.prompt.ids + episode.tokens)
        episode.tokens += completion.tokens
        episode.sampled += [True] * len(completion.tokens)
        episode.logprobs += completion.logprobs
        episode.turns += 1
        episode.truncated = completion.truncated
        episode.weight_version = completion.weight_version
        episode.messages.append({"role": "assistant", "content": self.encoder.reply_text(completion.tokens)})

    def _respond(self, episodes: list[Episode]) -> list[Episode]:
        """Lets the environment answer each episode's last reply, and returns those that continue."""
        if self.environment is None:
            return []
        calls = [(episode.prompt.place, copy.deepcopy((episode.messages, episode.prompt.row))) for episode in episodes]
        continuing = []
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
                continuing.append(episode)
        return continuing

    def _encode_response(self, episode: Episode, response: Any) -> tuple[list[Message], list[int]]:
        assert self.environment
        prompt = episode.prompt
        try:
            added = read_messages(response, "response", role_of_text="user")
            size = size_of(added)
            if size > MAX_RESPONSE_CHARACTERS:
                raise BadExample(f"gave {size:,} characters, over the limit of {MAX_RESPONSE_CHARACTERS:,}")
            encoder = self.encoder.with_kwargs(prompt.template_kwargs)
            return added, response_ids(encoder, episode.messages, added, prompt.tools, episode.tokens[-1])
        except BadExample as problem:
            raise RunError(f"{self.environment.label} on {prompt.place}: {problem}") from None
