"""Computes a run's reward: the weighted sum of built-in functions and the user's own."""

import copy
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.rewards import builtin
from nemo_rl_lite.rollout.rewards.functions import TIMED_OUT, Function
from nemo_rl_lite.rollout.rewards.math.gold import check_gold_answers
from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.redaction import excerpt
from nemo_rl_lite.utils.user_code import REGISTERED, find_function


class Reply(NamedTuple):
    prompt: Prompt
    messages: list[Message]  # all that came before it
    text: str
    opened_reasoning: str = ""  # the tag of a block that its prompt left open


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

    def reward(completion: str, opened: str) -> float:
        # A user's pattern may describe just what follows the prompt's tag, unless the reply repeats that.
        texts = [opened + completion] if opened in completion else [opened + completion, completion]
        return max(builtin.has_format(compiled, text, may_lack_opener=False) for text in texts)

    return reward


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

    def check_answers(self, prompts: Sequence[Prompt]) -> None:
        """Reports the answers that the math reward finds ambiguous or cannot read, and raises if it reads few."""
        if "math" in self._builtin_names:
            check_gold_answers(prompts, self._functions["math"], self._key)

    def _arguments(self, name: str, reply: Reply) -> tuple[Any, ...]:
        if name not in self._builtin_names:
            # A user's function gets copies, so that what it changes reaches no other.
            return copy.deepcopy((reply.messages, reply.text, reply.prompt.row))
        if name == "format":
            return reply.text, reply.opened_reasoning
        return reply.opened_reasoning + reply.text, reply.prompt.answer

    def score(self, replies: Sequence[Reply]) -> list[Reward]:
        parts: list[dict[str, float]] = [{} for _ in replies]
        timeouts = [0] * len(replies)
        for name, function in self._functions.items():
            calls = [(reply.prompt.place, self._arguments(name, reply)) for reply in replies]
            for index, value in enumerate(function.call_all(calls)):
                place, _ = calls[index]
                parts[index][name] = _as_float(value, function, place)
                if value is TIMED_OUT:
                    timeouts[index] += 1
        return [Reward(self._total(part), part, count) for part, count in zip(parts, timeouts, strict=True)]

    def _total(self, parts: dict[str, float]) -> float:
        return sum(weight * parts[name] for name, weight in zip(self.names, self._weights, strict=True))
