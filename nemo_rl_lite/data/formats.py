"""Finds which of a file's columns mean what, from its first rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nemo_rl_lite.data.chat.messages import decoded, is_transcript, read_conversation, read_flag
from nemo_rl_lite.data.readers.rows import BadExample, lookup, plain_name

SAMPLE_ROWS = 100
VERL_ANSWER = "reward_model.ground_truth"

# For each of our fields, the columns that can be it. The first that a file has is taken.
_NAMES = {
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "completions": ("completions",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "problem", "query", "input", "context"),
    "input": ("input", "context"),
    "history": ("history",),
    "completion": ("completion", "output", "response", "solution", "answer"),
    "answer": ("answer", "ground_truth", "final_answer", "target", "solution"),
    "label": ("label", "kto_tag"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
Kind = Literal["pairs", "ranked completions", "conversations", "prompts and completions", "prompts", "plain text"]
_FIELDS: dict[Kind, tuple[str, ...]] = {
    "pairs": ("prompt", "input", "history", "chosen", "rejected"),
    "ranked completions": ("prompt", "completions"),
    "conversations": ("messages",),
    "prompts and completions": ("prompt", "input", "history", "completion"),
    "prompts": ("prompt", "input", "history"),
    "plain text": ("text",),
}


def known_columns(own: Iterable[str | None]) -> set[str]:
    """Returns the names that we know, with the user's `own`."""
    ours = {name for names in _NAMES.values() for name in names}
    return ours | {plain_name(name) for name in own if name}


def _steps(column: str) -> list[str]:
    """Splits a path such as a.0.b or a[0].b."""
    return re.sub(r"\[(-?\d+)\]", r".\1", column).split(".")


def _reach(value: Any, steps: list[str], column: str) -> Any:
    if not steps:
        return value
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # as in a CSV's cell
        value = decoded(value, column)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", steps[0]):
        index = int(steps[0])
        return _reach(value[index], steps[1:], column) if -len(value) <= index < len(value) else None
    if not isinstance(value, dict):
        return None
    whole = lookup(value, ".".join(steps))
    return whole if whole is not None else _reach(lookup(value, steps[0]), steps[1:], column)


def column_value(row: dict[str, Any], column: str) -> Any:
    """Returns a column's value. A dot reaches into an object or a list, unless a column has that very name."""
    value = lookup(row, column)
    if value is not None or not re.search(r"[.\[]", column):
        return value
    return _reach(row, _steps(column), column)


@dataclass(frozen=True)
class Shape:
    """A file's format, and where it has each of our fields."""

    kind: Kind
    columns: dict[str, str]  # our field: the file's
    sides_repeat_prompt: bool = False  # as the beginning of their text
    absent: tuple[str, ...] = ()  # our fields whose column the user has named, and the first rows lack

    def __str__(self) -> str:
        names = [ours if ours == theirs else f"{theirs} as {ours}" for ours, theirs in self.columns.items()]
        remark = ""
        if self.kind == "pairs" and "prompt" not in self.columns:
            remark = ", whose prompt is what both sides begin with"
        elif self.sides_repeat_prompt:
            remark = ", whose sides repeat the prompt"
        return f"{self.kind}{remark} ({', '.join(names)})"


def _choose_kind(found: dict[str, str], named: set[str], wants_pairs: bool) -> Kind | None:
    """Chooses the format. Columns that the user has named go before those that were found."""
    if wants_pairs or named & {"chosen", "rejected"}:
        return "ranked completions" if "completions" in found and "chosen" not in found else "pairs"
    if "text" in named:
        return "plain text"
    if not named & {"messages", "completion"}:
        if "chosen" in found and "rejected" in found:
            return "pairs"
        if "completions" in found and "prompt" in found and "completion" not in found:
            return "ranked completions"
    if "messages" in found and ("messages" in named or not named & {"prompt", "completion"}):
        return "conversations"
    if "prompt" in found or "completion" in found:
        return "prompts and completions" if "completion" in found else "prompts"
    return "plain text" if "text" in found else None


def _repeats_prompt(row: dict[str, Any], columns: dict[str, str]) -> bool:
    try:
        prompt, *sides = (column_value(row, columns[ours]) for ours in ("prompt", "chosen", "rejected"))
    except BadExample:
        return False
    is_text = isinstance(prompt, str) and prompt and not is_transcript(prompt)
    return bool(is_text) and all(isinstance(side, str) and side.startswith(prompt) for side in sides)


def _is_answered(row: dict[str, Any], column: str) -> bool:
    try:
        return read_conversation(column_value(row, column), column)[-1]["role"] == "assistant"
    except BadExample:
        return False


def _holds_flags(rows: list[dict[str, Any]], column: str) -> bool:
    try:
        values = [column_value(row, column) for row in rows]
    except BadExample:
        return False
    return all(read_flag(value) is not None for value in values if value not in (None, ""))


def _holds_answers(rows: list[dict[str, Any]]) -> bool:
    """Tells whether verl's ground truths are texts or numbers. Others, such as test cases, only its rewards read."""
    try:
        return all(isinstance(column_value(row, VERL_ANSWER), str | int | float) for row in rows)
    except BadExample:
        return False


def _find_columns(present: set[str], columns: Mapping[Any, str | None]) -> dict[str, str]:
    """Maps our fields to the columns that the user has named, and the rest to those with a name that we know."""
    found = {ours: plain_name(theirs) for ours, theirs in columns.items() if theirs}
    for ours, names in _NAMES.items():
        taken = set() if ours == "answer" else set(found.values())  # an answer may be the completion too
        free = [name for name in names if name in present and name not in taken]
        if free and ours not in columns:
            found[ours] = free[0]
    if not columns.get("input") and found.get("prompt") not in ("instruction", "question"):
        found.pop("input", None)  # beside a whole prompt, such a column is something else, like a test's input
    return found


def detect_shape(
    sample: Sequence[Any], columns: Mapping[Any, str | None], wants_pairs: bool, extra_fields: tuple[str, ...]
) -> Shape | None:
    """Finds a file's format from its first rows. Returns None if no column is known."""
    rows = [row for row in sample if isinstance(row, dict)]
    present = {plain_name(name) for row in rows for name in row}
    named = {ours for ours, theirs in columns.items() if theirs}
    found = _find_columns(present, columns)
    if "answer" not in columns and "answer" not in found and "reward_model" in present and _holds_answers(rows):
        found["answer"] = VERL_ANSWER
    kind = _choose_kind(found, named, wants_pairs)
    if kind is None:
        return None

    if kind == "pairs":
        found = {"chosen": "chosen", "rejected": "rejected"} | found
    if "messages" in found and not any(_is_answered(row, found["messages"]) for row in rows):
        if kind == "conversations" and "completion" in found:  # the messages are the prompt, with the reply beside them
            kind = "prompts and completions"
            found["prompt"] = found["messages"]
        found.setdefault("prompt", found["messages"])
    if kind != "pairs":
        found.setdefault("prompt", "prompt")

    chat_fields = () if kind == "plain text" else ("system", "tools", "chat_template_kwargs")
    used = {ours: found[ours] for ours in (*_FIELDS[kind], *chat_fields, *extra_fields) if ours in found}
    if "label" in used and "label" not in named and not _holds_flags(rows, used["label"]):
        del used["label"]  # it names a class, say
    if "answer" in used and used["answer"] == used.get("completion"):
        kind = "prompts"
        del used["completion"]
    is_explicit_pair = kind == "pairs" and "prompt" in used
    repeats = is_explicit_pair and bool(rows) and all(_repeats_prompt(row, used) for row in rows)
    absent = [ours for ours, theirs in used.items() if ours in named and not {theirs, _steps(theirs)[0]} & present]
    return Shape(kind, used, repeats, tuple(absent))
