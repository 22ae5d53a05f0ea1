"""Recognizes a user's reward by its parameters, as ours, TRL's or verl's, and gives it that form's arguments."""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from nemo_rl_lite.data.formats import VERL_ANSWER, column_value
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import warn
from nemo_rl_lite.workers.functions import CallFailed

Form = Literal["ours", "TRL", "verl"]
Parameter = inspect.Parameter

_OURS = ("prompt", "completion", "row")
# Names that leave no doubt that the parameter expects what it gets.
_SYNONYMS = ({"prompt", "messages"}, {"completion", "response", "reply", "text"}, {"row", "example", "sample"})
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_EXPECTED = "should take (prompt, completion, row), or the parameters of TRL's or verl's form; see docs/rewards.md"


def _named(function: Callable[..., Any]) -> list[Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [one for one in parameters if one.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]


def _required(function: Callable[..., Any]) -> list[str]:
    return [one.name for one in _named(function) if one.default is Parameter.empty]


def find_form(label: str, function: Callable[..., Any]) -> Form:
    """Returns a function's form. It warns of one that only happens to take three arguments."""
    names = [one.name for one in _named(function)]
    if "completions" in names or "completion_ids" in names:
        return "TRL"
    if "solution_str" in names:
        missing = [name for name in _required(function) if name not in _VERL]
        if missing:
            raise InputError(f"{label} has verl's form, but also needs {missing[0]}, which verl does not pass")
        return "verl"
    try:
        bound = inspect.signature(function).bind(*_OURS).arguments
    except TypeError:
        raise InputError(f"{label} {_EXPECTED}") from None
    pairs = zip(names, _OURS, _SYNONYMS, strict=False)
    odd = [
        f"{name} gets the {given}"
        for name, given, usual in pairs
        if name in bound and name.strip("_") not in {"", *usual}
    ]
    if odd:
        warn(
            f"{label} is called as f(prompt, completion, row), so {' and '.join(odd)}. Renaming them ends this warning"
        )
    return "ours"


def check_columns(label: str, function: Callable[..., Any], prompt: Prompt) -> None:
    """Raises InputError if a function of TRL's form needs a column that the data lacks."""
    for name in _required(function):
        if name not in _TRL and name not in prompt.row:
            columns = ", ".join(prompt.row)
            raise InputError(f"{label} has TRL's form and needs the column {name}, but {prompt.place} has {columns}")


# A user's function gets copies, so that what it changes reaches no other.


def our_arguments(episode: Episode) -> tuple[Any, ...]:
    return copy.deepcopy((episode.messages[:-1], episode.reply, episode.prompt.row))


def verl_arguments(episode: Episode) -> dict[str, Any]:
    row = copy.deepcopy(episode.prompt.row)
    try:
        truth = column_value(row, VERL_ANSWER)
    except BadExample as problem:
        raise CallFailed(str(problem)) from None
    extra_info = row.get("extra_info") or {}
    return {
        "data_source": row.get("data_source"),
        "solution_str": episode.reply,
        "ground_truth": episode.prompt.answer if truth is None else truth,
        "extra_info": extra_info | {"num_turns": episode.turns} if isinstance(extra_info, dict) else extra_info,
    }


def trl_arguments(episodes: Sequence[Episode], as_text: bool, step: int, last_step: int) -> dict[str, Any]:
    """Returns the arguments for one prompt's episodes. As in TRL, a prompt column of text makes them `as_text`."""
    prompt = episodes[0].prompt
    columns = {name: value for name, value in prompt.row.items() if name not in ("prompt", "completion")}
    arguments = {name: [copy.deepcopy(value) for _ in episodes] for name, value in columns.items()}
    prompts: list[Any] = [prompt.row["prompt"] if as_text else copy.deepcopy(prompt.messages) for _ in episodes]
    completions: list[Any] = []
    for episode in episodes:
        is_continued = episode.messages[: len(prompt.messages)] == prompt.messages  # an agent writes its own prompt
        added = episode.messages[len(prompt.messages) if is_continued else -1 :]
        completions.append(episode.reply if as_text else copy.deepcopy(added))
    return arguments | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [episode.branches[-1].tokens for episode in episodes],
        "trainer_state": SimpleNamespace(global_step=step, max_steps=last_step),
    }
