"""Computes a run's reward: the weighted sum of built-in functions and the user's own."""

import copy
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.rewards import builtin
from nemo_rl_lite.rollout.rewards.functions import TIMED_OUT, Function
from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.redaction import excerpt
from nemo_rl_lite.utils.terminal import warn
from nemo_rl_lite.utils.user_code import REGISTERED, find_function


@dataclass(frozen=True)
class Reward:
    """One reply's reward."""

    total: float
    parts: dict[str, float]  # unweighted, by name
    timeouts: int  # how many of the parts ran out of time, and so are 0


def _format_reward(pattern: str, section: str) -> Callable[[str, str], float]:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"{section}.format_pattern: not a regular expression: {error}") from None
    return lambda completion, _: builtin.has_format(compiled, completion)


def _as_float(value: Any, function: Function, place: str) -> float:
    """Converts what a reward function returned to a finite float. A timeout counts as 0."""
    if value is TIMED_OUT:
        return 0.0
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise RunError(f"{function.label} gave {excerpt(value)} on {place}; it should give a finite number")
    return float(value)


class WeightedRewards:
    """Scores replies with the functions in `rewards`, weighted by `reward_weights`. `section` holds those keys."""

    def __init__(self, config: RolloutSettings, section: str) -> None:
        self._key = f"{section}.rewards"
        builtins = builtin.COMPARING | {"format": _format_reward(config.format_pattern, section)}
        self._functions: dict[str, Function] = {}
        for text in config.rewards:
            if text in builtins and text in REGISTERED["reward"]:
                raise InputError(f"{self._key}: {text} is built in, so register yours under another name")
            function = builtins.get(text) or find_function("reward", self._key, text, builtins)
            name = text.rpartition(":")[2]
            if name in self._functions:
                raise InputError(f"{self._key}: two are named {name}, and each needs a metric of its own")
            self._functions[name] = Function(f"{self._key}: {text}", function, config.reward_timeout_seconds)
        self.names = list(self._functions)
        self._weights = config.reward_weights or [1.0] * len(self.names)
        self._builtin_names = [text for text in config.rewards if text in builtins]

    def _unreadable_answers(self, prompts: Sequence[Prompt]) -> list[str]:
        """Describes each answer that the math reward could never match."""
        if "math" not in self._builtin_names:
            return []
        parser = replace(self._functions["math"], function=builtin.parse_gold)
        parsed = parser.call_all([(prompt.place, (prompt.answer,)) for prompt in prompts])
        return [
            f"{prompt.place}: the math reward finds no number or formula in the answer {excerpt(prompt.answer)}"
            for prompt, values in zip(prompts, parsed, strict=True)
            if values is TIMED_OUT or not values
        ]

    def check_answers(self, prompts: Sequence[Prompt]) -> None:
        """Raises if the math reward is in use and cannot read most of the answers."""
        problems = self._unreadable_answers(prompts)
        if len(problems) > len(prompts) / 2:
            raise InputError(f"{problems[0]}, nor in most others; {self._key} names other rewards, such as exact_match")

    def _arguments(self, name: str, prompt: Prompt, messages: list[Message], text: str) -> tuple[Any, ...]:
        if name in self._builtin_names:
            return text, prompt.answer
        # A user's function gets copies, so that what it changes reaches no other.
        return copy.deepcopy((messages, text, prompt.row))

    def score(self, replies: Sequence[tuple[Prompt, list[Message], str]]) -> list[Reward]:
        """Scores each reply, given as its example, the messages before it, and its text."""
        distinct_prompts = {prompt.place: prompt for prompt, _, _ in replies}
        problems = self._unreadable_answers(list(distinct_prompts.values()))
        if problems:
            warn(f"{len(problems)} example(s) can only score 0; the first: {problems[0]}")

        parts: list[dict[str, float]] = [{} for _ in replies]
        timeouts = [0] * len(replies)
        for name, function in self._functions.items():
            calls = []
            for prompt, messages, text in replies:
                calls.append((prompt.place, self._arguments(name, prompt, messages, text)))
            for index, value in enumerate(function.call_all(calls)):
                place, _ = calls[index]
                parts[index][name] = _as_float(value, function, place)
                if value is TIMED_OUT:
                    timeouts[index] += 1
        return [Reward(self._total(part), part, count) for part, count in zip(parts, timeouts, strict=True)]

    def _total(self, parts: dict[str, float]) -> float:
        return sum(weight * parts[name] for name, weight in zip(self.names, self._weights, strict=True))
