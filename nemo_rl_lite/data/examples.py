"""Reads a row of any shape into one form: a context, and the replies to it."""

import os
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_lite.data.chat.messages import (
    SHAPE,
    Message,
    Tools,
    decoded,
    is_transcript,
    read_conversation,
    read_messages,
    read_text_field,
)
from nemo_rl_lite.data.formats import Shape, column_value
from nemo_rl_lite.data.readers.rows import BadExample, kind_of, lookup
from nemo_rl_lite.utils.redaction import excerpt


@dataclass(frozen=True)
class Example:
    context: list[Message]
    replies: list[Message]  # none, one, or the chosen and the rejected
    tools: Tools = None
    answer: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    replies_in_prompt: range = range(0)  # which of the assistant's turns, counted from 0, a prompt column gave


@dataclass(frozen=True)
class Text:
    """An example that no chat template touches."""

    context: str
    replies: list[str]


def _count_replies(turns: list[Message]) -> int:
    return sum(turn["role"] == "assistant" for turn in turns)


class _Fields:
    """Reads a row by the names of our fields."""

    def __init__(self, row: dict[str, Any], shape: Shape) -> None:
        self.row = row
        self.shape = shape
        self.names = shape.columns
        self.replies_in_prompt = range(0)

    def get(self, ours: str) -> Any:
        return column_value(self.row, self.names[ours]) if ours in self.names else None

    def need(self, ours: str, expected: str = SHAPE) -> Any:
        value = self.get(ours)
        if value is None:
            problem = f"field {self.names.get(ours, ours)!r}: missing or null; expected {expected}"
            raise BadExample(f"{problem}. {describe_fields(self.row)}; data.columns.{ours} names another")
        return value

    def text(self, ours: str) -> str | None:
        value = self.get(ours)
        return None if value is None else read_text_field(value, self.names[ours])

    def reply_turns(self, value: Any, name: str) -> list[Message]:
        """Reads a reply, and any turns that lead up to it."""
        if isinstance(value, str) and is_transcript(self.get("prompt")):
            value = value.removeprefix(" ")  # the space after "Assistant:"
        turns = read_messages(value, name, "assistant")
        if turns[-1]["role"] != "assistant":
            raise BadExample(f"field {name!r}: should end with the assistant's reply, not a {turns[-1]['role']} turn")
        return turns

    def prompt(self) -> list[Message]:
        value = self.need("prompt")
        name = self.names["prompt"]
        is_list = name in ("messages", "conversations", "conversation")
        turns = read_conversation(value, name) if is_list else read_messages(value, name, "user")
        extra = self.text("input")
        if extra and extra.strip():
            turns[-1]["content"] = "\n\n".join(filter(None, (turns[-1]["content"], extra)))
        history = self._history()
        self.replies_in_prompt = range(_count_replies(history), _count_replies(history + turns))
        return history + turns

    def tools(self) -> list[dict[str, Any]]:
        tools = decoded(self.get("tools"), "tools") or []
        if isinstance(tools, dict):
            tools = [tools]
        if isinstance(tools, list):
            tools = [decoded(tool, "tools") for tool in tools]
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise BadExample(f"field {self.names['tools']!r}: expected a list of JSON schemas, got {kind_of(tools)}")
        return tools

    def template_kwargs(self) -> dict[str, Any]:
        kwargs = decoded(self.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise BadExample(f"field {self.names['chat_template_kwargs']!r}: expected an object, got {kind_of(kwargs)}")
        return {key: value for key, value in kwargs.items() if value is not None}  # Parquet fills in other rows' keys

    def _history(self) -> list[Message]:
        """Reads Alpaca's earlier [question, answer] pairs."""
        history = decoded(self.get("history"), "history") or []
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [
                {"role": r, "content": t} for pair in history for r, t in zip(("user", "assistant"), pair, strict=True)
            ]
        return read_messages(history, "history", "user") if history else []


def describe_fields(row: dict[str, Any]) -> str:
    return f"The row has {', '.join(excerpt(name) for name in list(row)[:12]) or 'no fields'}"


def _ranked_sides(fields: _Fields) -> dict[str, Any]:
    """Returns the best and the worst of NeMo RL's completions, in which a lower rank is better."""
    expected = 'a list of two or more {"rank", "completion"} objects'
    entries = decoded(fields.need("completions", expected), "completions")
    if not isinstance(entries, list) or len(entries) < 2 or not all(isinstance(entry, dict) for entry in entries):
        raise BadExample(f"field 'completions': expected {expected}, got {kind_of(entries)}")
    try:
        ranks = [float(lookup(entry, "rank")) for entry in entries]
    except (TypeError, ValueError, OverflowError):
        raise BadExample("field 'completions': each needs a number as its rank") from None
    if not min(ranks) < max(ranks):
        raise BadExample("field 'completions': all have the same rank, so none is preferred")
    indices = ranks.index(min(ranks)), ranks.index(max(ranks))
    return {f"completions[{index}].completion": lookup(entries[index], "completion") for index in indices}


def _sides(fields: _Fields) -> dict[str, Any]:
    """Returns each reply's value, by the name of its field."""
    if fields.shape.kind == "ranked completions":
        return _ranked_sides(fields)
    wanted = {"pairs": ("chosen", "rejected"), "prompts and completions": ("completion",)}.get(fields.shape.kind, ())
    sides = {fields.names[ours]: fields.need(ours) for ours in wanted}
    if len(sides) < len(wanted):
        raise BadExample("data.columns names one column for both chosen and rejected")
    if fields.shape.sides_repeat_prompt:
        prompt = fields.need("prompt")
        if not all(isinstance(side, str) and side.startswith(str(prompt)) for side in sides.values()):
            raise BadExample(
                f"field {fields.names['prompt']!r}: the sides do not begin with it, as in the file's first rows"
            )
        return {name: side.removeprefix(str(prompt)).lstrip() for name, side in sides.items()}
    return sides


def _split_text(fields: _Fields, sides: dict[str, Any]) -> Text:
    """Splits two texts into a prompt, which is the whole words that both begin with, and two replies."""
    texts = [read_text_field(value, name) for name, value in sides.items()]
    shared = os.path.commonprefix(texts)  # noqa: RUF071 - by character
    prompt = "".join(f"{shared}.".rsplit(maxsplit=1)[:-1])  # the dot stands for the word that they part in
    if not prompt and shared.isascii():  # other scripts may have no spaces
        fields.need("prompt", f"{SHAPE}, since the sides do not begin with the same words")
    prompt = prompt or shared
    return Text(prompt, [text.removeprefix(prompt) for text in texts])


def _context_and_replies(fields: _Fields, sides: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Reads the prompt and the replies. A side's earlier turns join the prompt, and must be the same on both."""
    turns = [fields.reply_turns(value, name) for name, value in sides.items()]
    history = turns[0][:-1] if turns else []
    names = list(sides)
    if any(side[:-1] != history for side in turns):
        raise BadExample(f"fields {names[0]!r} and {names[1]!r}: differ before their last reply")
    prompt = fields.prompt() if not history or fields.get("prompt") not in (None, []) else []
    if not history or history[0]["role"] == "assistant":
        prompt += history
    elif all(message in history for message in prompt if message["role"] != "system"):  # the sides repeat it
        prompt = [message for message in prompt if message not in history] + history
    else:
        raise BadExample(f"field {fields.names['prompt']!r}: is not the prompt that {names[0]!r} begins with")
    if prompt[-1]["role"] == "assistant" and not history:
        raise BadExample(f"field {fields.names['prompt']!r}: ends with an assistant turn, so the reply answers nothing")
    return prompt, [side[-1] for side in turns]


def read_example(row: Any, shape: Shape | None, system_prompt: str | None) -> Example | Text:
    if isinstance(row, BadExample):
        raise row
    if not isinstance(row, dict):
        raise BadExample(f"expected an object with named fields, got {kind_of(row)}")
    if shape is None:
        raise BadExample(
            "expected fields such as messages, prompt and completion, or text. "
            f"{describe_fields(row)}; data.columns says which is which, as in data.columns.prompt=NAME"
        )
    fields = _Fields(row, shape)
    for ours in shape.absent:
        fields.need(ours, "it, since it was named")
    if shape.kind == "plain text":
        return Text("", [read_text_field(fields.need("text", "text"), shape.columns["text"])])
    if shape.kind == "conversations":
        context = read_conversation(fields.need("messages"), shape.columns["messages"])
        replies = [context.pop()] if context[-1]["role"] == "assistant" else []
    else:
        sides = _sides(fields)
        if "prompt" not in shape.columns and all(isinstance(s, str) and not is_transcript(s) for s in sides.values()):
            return _split_text(fields, sides)
        context, replies = _context_and_replies(fields, sides)

    system = fields.text("system") or system_prompt
    if system and not (context and context[0]["role"] == "system"):
        context.insert(0, {"role": "system", "content": system})
    if not context:
        raise BadExample("has only a reply, and nothing that it answers")
    return Example(
        context=context,
        replies=replies,
        tools=fields.tools() or None,
        answer=fields.text("answer"),
        template_kwargs=fields.template_kwargs(),
        replies_in_prompt=fields.replies_in_prompt,
    )
