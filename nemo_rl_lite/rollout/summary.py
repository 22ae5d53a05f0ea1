"""Summarizes rewarded episodes, as metrics and as samples to log."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.utils.redaction import redacted


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns means. A reward's is over the episodes that have it, and the total's is NaN if all are masked."""
    totals = [episode.reward.total for episode in episodes if not episode.reward.masked]
    by_name = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.reward.parts | episode.reward.extras).items():
            by_name[f"reward/{name}"].append(value)
        if episode.prompt.source and not episode.reward.masked:
            by_name[f"source/{episode.prompt.source}/reward"].append(episode.reward.total)
    metrics = {"reward": fmean(totals) if totals else math.nan} | {name: fmean(own) for name, own in by_name.items()}
    calls = sum(episode.tool_calls for episode in episodes)
    return metrics | {
        "masked_samples": len(episodes) - len(totals),
        "reward_timeouts": sum(episode.reward.timeouts for episode in episodes),
        "truncation_rate": fmean(episode.truncated for episode in episodes),
        "mean_gen_tokens_per_sample": fmean(episode.sampled_tokens for episode in episodes),
        "avg_turns_per_sample": fmean(episode.turns for episode in episodes),
        "tool_calls_per_sample": calls / len(episodes),
        "tool_error_rate": sum(episode.tool_errors for episode in episodes) / max(calls, 1),
    }


def _is_right(episode: Episode, first_reward: str | None) -> bool:
    """Tells whether the first reward gave 1 or more, or the total did, if that reward was not asked."""
    reward = episode.reward
    return not reward.masked and reward.parts.get(first_reward or "", reward.total) >= 1


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Estimates without bias the chance that one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def accuracy_metrics(groups: Sequence[Sequence[Episode]], first_reward: str | None) -> dict[str, float]:
    samples = len(groups[0])
    counts = [sum(_is_right(episode, first_reward) for episode in group) for group in groups]
    metrics = {"accuracy": fmean(counts) / samples}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"pass@{k}"] = fmean(pass_at_k(samples, right, k) for right in counts)
    by_source = defaultdict(list)
    for group, right in zip(groups, counts, strict=True):
        by_source[group[0].prompt.source].append(right / samples)
    metrics |= {f"source/{source}/accuracy": fmean(own) for source, own in by_source.items() if source}
    return metrics


def _sample(episode: Episode, encoder: ChatEncoder) -> dict[str, Any]:
    texts = [encoder.decode(branch.ids) for branch in episode.branches]
    return {
        "row": episode.prompt.place,
        "prompt": episode.messages[:-1] if episode.turns else episode.messages,
        "completion": episode.reply,
        "text": "\n\n".join(texts),
        "reward": None if episode.reward.masked else episode.reward.total,
        "rewards": episode.reward.parts,
        "truncated": episode.truncated,
        "weight_version": episode.weight_version,
    }


def logged_samples(groups: Sequence[Sequence[Episode]], limit: int, encoder: ChatEncoder) -> list[dict[str, Any]]:
    """Returns each prompt's first completion, then each one's second, up to the limit."""
    interleaved = [episode for nth in zip(*groups, strict=True) for episode in nth]
    return redacted([_sample(episode, encoder) for episode in interleaved[:limit]])
