"""Summarizes rewarded episodes, as metrics and as samples to log."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.utils.redaction import redacted


def count_timeouts(episodes: Sequence[Episode]) -> int:
    return sum(episode.reward.timeouts + episode.timeouts for episode in episodes)


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    metrics = {"reward": fmean(episode.reward.total for episode in episodes)}
    for name in episodes[0].reward.parts:
        metrics[f"reward/{name}"] = fmean(episode.reward.parts[name] for episode in episodes)
    return metrics | {
        "reward_timeouts": count_timeouts(episodes),
        "truncation_rate": fmean(episode.truncated for episode in episodes),
        "mean_gen_tokens_per_sample": fmean(len(episode.logprobs) for episode in episodes),
        "avg_turns_per_sample": fmean(episode.turns for episode in episodes),
    }


def logged_samples(groups: list[list[Episode]], limit: int, encoder: ChatEncoder) -> list[dict[str, Any]]:
    """Returns each prompt's first completion, then each one's second, up to the limit."""
    interleaved = [episode for nth in zip(*groups, strict=True) for episode in nth]
    samples = [
        {
            "row": episode.prompt.place,
            "prompt": episode.messages[:-1],
            "completion": episode.messages[-1]["content"],
            "text": encoder.decode(episode.prompt.ids + episode.tokens),
            "reward": episode.reward.total,
            "rewards": episode.reward.parts,
            "truncated": episode.truncated,
            "weight_version": episode.weight_version,
        }
        for episode in interleaved[:limit]
    ]
    return redacted(samples)
