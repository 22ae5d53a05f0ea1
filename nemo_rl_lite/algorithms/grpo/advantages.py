"""Computes how much better each of a prompt's completions is than the others."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.batch import Group
from nemo_rl_lite.rollout.episodes import Episode, as_groups

ADVANTAGES = "advantages"  # a key of `Group.values`
_LENGTH = "length penalty"  # no reward has this name
STD_FLOOR = 1e-4  # added to the standard deviation, so that rounding noise among equal rewards is not blown up


def rewards_vary(episodes: Sequence[Episode]) -> bool:
    return len({episode.reward.total for episode in episodes if not episode.reward.masked}) > 1


def has_advantage(group: Group) -> bool:
    return any(own[0] for own in group.values[ADVANTAGES])


def group_advantages(rewards: Sequence[float], leave_one_out: bool, normalize: bool) -> list[float]:
    """Subtracts a baseline from each reward, and may divide by the standard deviation.

    That is the whole group's: the others' alone is 0 for the winner of [1, 0, 0, 0].
    """
    values = np.asarray(rewards, dtype=np.float64)
    if len(set(rewards)) <= 1:
        return [0.0] * len(values)
    baseline = (values.sum() - values) / (len(values) - 1) if leave_one_out else values.mean()
    scale = values.std(ddof=1) + STD_FLOOR if normalize else 1
    return ((values - baseline) / scale).tolist()


class Trainable(NamedTuple):
    """One prompt's episodes that are to be trained on."""

    episodes: list[Episode]
    advantages: list[float]

    def groups(self, chosen: slice) -> list[Group]:
        return as_groups(self.episodes[chosen], **{ADVANTAGES: self.advantages[chosen]})


def length_penalty(tokens: int, limit: int, settings: GRPOSection) -> float:
    """Returns DAPO's soft penalty: 0 up to the buffer before the limit, and then linear."""
    buffer = settings.overlong_buffer_fraction * limit
    if not buffer:
        return 0.0
    return settings.overlong_buffer_penalty * min(max(tokens - (limit - buffer), 0) / buffer, 1)


def advantages_by_reward(
    parts: Sequence[Mapping[str, float]], weights: Mapping[str, float], settings: GRPOSection
) -> np.ndarray:
    """Adds up each reward's own advantages, among the episodes that have it. A reward with no weight has 1."""
    total = np.zeros(len(parts))
    for name in dict.fromkeys(name for own in parts for name in own):
        members = [index for index, own in enumerate(parts) if name in own]
        rewards = [parts[index][name] for index in members]
        advantages = group_advantages(rewards, settings.use_leave_one_out_baseline, settings.normalize_rewards)
        total[members] += weights.get(name, 1.0) * np.asarray(advantages)
    return total


def _advantages(episodes: list[Episode], settings: GRPOSection, weights: Mapping[str, float], limit: int) -> np.ndarray:
    penalties = [length_penalty(episode.sampled_tokens, limit, settings) for episode in episodes]
    pairs = list(zip(episodes, penalties, strict=True))
    if settings.normalize_each_reward:
        parts = [episode.reward.parts | {_LENGTH: -penalty} for episode, penalty in pairs]
        return advantages_by_reward(parts, weights, settings)
    rewards = [episode.reward.total - penalty for episode, penalty in pairs]
    return np.asarray(group_advantages(rewards, settings.use_leave_one_out_baseline, settings.normalize_rewards))


def with_advantages(
    all_episodes: list[list[Episode]],
    max_groups: int,
    settings: GRPOSection,
    weights: Mapping[str, float] | None = None,
    max_new_tokens: int = 0,
) -> list[Trainable]:
    """Returns what is left to train on after masking, dynamic sampling's filter and overlong filtering."""
    if settings.use_dynamic_sampling:
        all_episodes = list(filter(rewards_vary, all_episodes))[:max_groups]
    groups = [[episode for episode in group if not episode.reward.masked] for group in all_episodes]
    by_group = [_advantages(episodes, settings, weights or {}, max_new_tokens) for episodes in groups]
    if settings.normalize_each_reward and settings.normalize_rewards and sum(map(len, by_group)) > 1:
        scale = np.concatenate(by_group).std(ddof=1) + STD_FLOOR  # or they would grow with the number of rewards
        by_group = [advantages / scale for advantages in by_group]
    trainable = []
    for episodes, advantages in zip(groups, by_group, strict=True):
        kept = [index for index, one in enumerate(episodes) if not (settings.overlong_filtering and one.truncated)]
        if kept:
            trainable.append(Trainable([episodes[index] for index in kept], advantages[kept].tolist()))
    return trainable


def minibatches(trainable: list[Trainable], count: int) -> list[list[Group]]:
    """Splits the episodes, in order, into up to `count` even runs."""
    total = sum(len(one.episodes) for one in trainable)
    batches = []
    for index in range(count):
        start = total * index // count
        stop = total * (index + 1) // count
        groups = []
        for one in trainable:
            groups += one.groups(slice(max(start, 0), max(stop, 0)))
            start -= len(one.episodes)
            stop -= len(one.episodes)
        batches.append(groups)
    return list(filter(None, batches))
