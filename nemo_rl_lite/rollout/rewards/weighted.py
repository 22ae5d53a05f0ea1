"""A run's reward: the weighted sum of built-in functions and the user's own."""

import copy
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.rewards import builtin
from nemo_rl_lite.rollout.rewards.functions import TIMED_OUT, Function
from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.user_code import REGISTERED, find_function


@dataclass(frozen=True)
class Reward:
    total: float
    parts: dict[str, float]  # unweighted, by name
    timeouts: int


def _format_reward(pattern: str) -> Callable[[str, str], float]:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"grpo.format_pattern: not a regular expression: {error}") from None
    return lambda completion, _: builtin.has_format(compiled, completion)


def _as_float(value: Any, function: Function, place: str) -> float:
    if value is TIMED_OUT:
        return 0.0
    if getattr(value, "ndim", None) == 0:  # of numpy or torch
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise RunError(f"{function.label} gave {value!r:.60} on {place}; it should give a finite number")
    return float(value)


class WeightedRewards:
    def __init__(self, config: GRPOSection) -> None:
        self._functions: dict[str, Function] = {}
        known = builtin.COMPARING | {"format": _format_reward(config.format_pattern)}
        for text in config.rewards:
            if text in known and text in REGISTERED["reward"]:
                raise InputError(f"grpo.rewards: {text} is built in, so register yours under another name")
            found = known.get(text) or find_function("reward", "grpo.rewards", text, known)
            function = Function(f"grpo.rewards: {text}", found, config.reward_timeout_seconds)
            if (name := text.rpartition(":")[2]) in self._functions:
                raise InputError(f"grpo.rewards: two are named {name}, and each needs a metric of its own")
            self._functions[name] = function
        self.names = list(self._functions)
        self._weights = config.reward_weights or [1.0] * len(self.names)
        self._builtin = [text for text in config.rewards if text in known]

    def _unreadable(self, prompts: Sequence[Prompt]) -> list[str]:
        """Describes each answer that the math reward could never match."""
        if "math" not in self._builtin:
            return []
        parser = replace(self._functions["math"], function=builtin.parse_gold)
        parsed = parser.call_all([(prompt.place, (prompt.answer,)) for prompt in prompts])
        return [
            f"{prompt.place}: the math reward finds no number or formula in the answer {prompt.answer!r:.60}"
            for prompt, values in zip(prompts, parsed, strict=True)
            if values is TIMED_OUT or not values
        ]

    def check_answers(self, prompts: Sequence[Prompt]) -> None:
        if len(problems := self._unreadable(prompts)) > len(prompts) / 2:
            raise InputError(
                f"{problems[0]}, nor in most others; grpo.rewards names other rewards, such as exact_match"
            )

    def score(self, replies: Sequence[tuple[Prompt, list[Message], str]]) -> list[Reward]:
        """Takes each reply's row, the messages before it, and its text."""
        if problems := self._unreadable(list({prompt.place: prompt for prompt, _, _ in replies}.values())):
            say(f"Warning: {len(problems)} row(s) can only score 0; the first: {problems[0]}")
        columns, timeouts = [], [0] * len(replies)
        for name, function in self._functions.items():
            # A user's function gets copies, so that what it changes reaches no other.
            calls = [
                (
                    prompt.place,
                    (text, prompt.answer) if name in self._builtin else copy.deepcopy((messages, text, prompt.row)),
                )
                for prompt, messages, text in replies
            ]
            values = function.call_all(calls)
            timeouts = [count + (value is TIMED_OUT) for count, value in zip(timeouts, values, strict=True)]
            columns.append([_as_float(value, function, place) for value, (place, _) in zip(values, calls, strict=True)])
        return [
            Reward(
                sum(w * part for w, part in zip(self._weights, parts, strict=True)),
                dict(zip(self.names, parts, strict=True)),
                count,
            )
            for *parts, count in zip(*columns, timeouts, strict=True)
        ]
