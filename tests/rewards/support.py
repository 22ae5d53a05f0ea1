"""Scores made-up replies as a rollout does, without a model."""

from pathlib import Path

import numpy as np

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.episodes import Branch, Episode
from nemo_rl_lite.rollout.rewards.weighted import WeightedRewards
from nemo_rl_lite.utils.event_loop import all_of, run_until

CASES = Path(__file__).with_name("cases.py")
MESSAGES = [{"role": "user", "content": "2 + 2?"}]


def example(answer="4", **row):
    return Prompt([1], MESSAGES, None, row, answer, "a.jsonl, line 7")


def started(start_pool=None, **settings):
    calls = Calls(GRPOSection(**settings), "grpo")
    rewards = WeightedRewards(calls)
    calls.start(start_pool, samples_per_step=1)
    return rewards


def scored(rewards, prompt, *replies):
    """Returns the `Reward` of each reply. Their tokens are their bytes."""
    episodes = []
    for index, reply in enumerate(replies):
        messages = [*prompt.messages, {"role": "assistant", "content": reply}]
        branch = Branch(prompt.ids, np.array(list(reply.encode()), np.int32))
        episodes.append(Episode(prompt, (0, index), messages, [branch], turns=1))
    run_until(all_of(map(rewards.score_episode, episodes)))
    run_until(rewards.score_group(episodes, step=2, last_step=9))
    run_until(rewards.score_with_models(episodes))
    for episode in episodes:
        rewards.finish(episode)
    return [episode.reward for episode in episodes]


def totals(rewards):
    """None stands for a masked one."""
    return [None if reward.masked else reward.total for reward in rewards]
