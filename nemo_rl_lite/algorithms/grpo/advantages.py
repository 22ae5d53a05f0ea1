"""Computes how much better each of a prompt's completions is than the others."""

from collections.abc import Sequence

import numpy as np

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.batch import Group
from nemo_rl_lite.rollout.episodes import Episode, as_group

ADVANTAGES = "advantages"  # a key of `Group.values`
STD_FLOOR = 1e-4  # added to the standard deviation, so that rounding noise among equal rewards is not blown up


def rewards_vary(episodes: Sequence[Episode]) -> bool:
    return len({episode.reward.total for episode in episodes}) > 1


def has_advantage(group: Group) -> bool:
    return any(map(any, group.values[ADVANTAGES]))


def group_advantages(rewards: Sequence[float], leave_one_out: bool, normalize: bool) -> list[float]:
    """Subtracts a baseline from each reward, and may divide by the standard deviation.

    That is the whole group's: the others' alone is 0 for the winner of [1, 0, 0, 0].
    """
    values = np.asarray(rewards, dtype=np.float64)
    if len(set(rewards)) == 1:
        return [0.0] * len(values)
    baseline = (values.sum() - values) / (len(values) - 1) if leave_one_out else values.mean()
    scale = values.std(ddof=1) + STD_FLOOR if normalize else 1
    return ((values - baseline) / scale).tolist()


def with_advantages(all_episodes: list[list[Episode]], max_groups: int, settings: GRPOSection) -> list[Group]:
    """Returns the groups to train on, after dynamic sampling's filter and overlong filtering."""
    if settings.use_dynamic_sampling:
        all_episodes = list(filter(rewards_vary, all_episodes))[:max_groups]
    groups = []
    for episodes in all_episodes:
        rewards = [episode.reward.total for episode in episodes]
        advantages = group_advantages(rewards, settings.use_leave_one_out_baseline, settings.normalize_rewards)
        group = as_group(episodes).with_constants(ADVANTAGES, advantages)
        if settings.overlong_filtering:
            group = group.select([index for index, episode in enumerate(episodes) if not episode.truncated])
        if group.continuations:
            groups.append(group)
    return groups
