"""Defines the built-in rewards. Each returns 1 or 0."""

import re
from collections.abc import Callable

from nemo_rl_lite.rollout.rewards.math.answers import is_right
from nemo_rl_lite.rollout.rewards.reasoning import after_reasoning, with_think_tags
from nemo_rl_lite.utils.time_limit import TIMED_OUT, call_within, can_set_time_limit

MATH_REWARD_SECONDS = 30.0  # outside a run, which has reward_timeout_seconds


def math(completion: str, answer: str) -> float:
    """Returns 1 if the completion's final answer is mathematically equal to `answer`. It has no time limit."""
    return float(is_right(completion, answer))


def math_reward(completion: str, answer: str) -> float:
    """Returns 1.0 if the completion's final answer is mathematically equal to `answer`, and else 0.0.

    This is the `math` reward. Only what follows the reasoning counts, and unfinished reasoning scores 0. In the main
    thread, a comparison that takes over 30 seconds scores 0.
    """
    answer = str(answer)  # a column of answers often holds numbers
    if not can_set_time_limit():
        return math(completion, answer)
    reward = call_within(MATH_REWARD_SECONDS, lambda: math(completion, answer))
    return 0.0 if reward is TIMED_OUT else reward


def exact_match(completion: str, answer: str) -> float:
    """Returns 1 if the completion, or what follows its reasoning, is `answer`, apart from surrounding whitespace."""
    final = after_reasoning(completion).strip() or None
    return float(answer.strip() in (completion.strip(), final))


def has_format(pattern: re.Pattern[str], completion: str, may_lack_opener: bool = True) -> float:
    """Returns 1 if the whole completion matches `pattern`, in which <think> stands for any family's marker.

    With `may_lack_opener`, a block that is closed but never opened is taken to have been opened by the prompt.
    """
    respelled = with_think_tags(completion)
    if may_lack_opener and "</think>" in respelled and "<think>" not in respelled:
        respelled = "<think>" + respelled
    return float(any(pattern.fullmatch(text) for text in (completion, respelled)))


def format_reward(pattern: re.Pattern[str], completion: str, opened: str) -> float:
    """The `format` reward. `opened` is the tag of a reasoning block that the prompt left open."""
    # A user's pattern may describe just what follows the prompt's tag, unless the reply repeats that.
    texts = [opened + completion] if opened in completion else [opened + completion, completion]
    return max(has_format(pattern, text, may_lack_opener=False) for text in texts)


COMPARING: dict[str, Callable[[str, str], float]] = {"math": math, "exact_match": exact_match}
"""The rewards that compare a completion with its example's answer, by name."""
