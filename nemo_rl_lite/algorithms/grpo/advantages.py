"""Computes how much better each of a prompt's completions is than the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.batch import Group
from nemo_rl_lite.rollout.episodes import Episode, as_groups

ADVANTAGES = "advantages"  # a key of `Group.values`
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


def with_advantages(all_episodes: list[list[Episode]], max_groups: int, settings: GRPOSection) -> list[Trainable]:
    """Returns what is left to train on after masking, dynamic sampling's filter and overlong filtering."""
    if settings.use_dynamic_sampling:
        all_episodes = list(filter(rewards_vary, all_episodes))[:max_groups]
    trainable = []
    for group in all_episodes:
        episodes = [episode for episode in group if not episode.reward.masked]
        rewards = [episode.reward.total for episode in episodes]
        advantages = group_advantages(rewards, settings.use_leave_one_out_baseline, settings.normalize_rewards)
        kept = [index for index, one in enumerate(episodes) if not (settings.overlong_filtering and one.truncated)]
        if kept:
            trainable.append(Trainable([episodes[index] for index in kept], [advantages[index] for index in kept]))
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
