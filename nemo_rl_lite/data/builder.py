"""The interface by which an algorithm says how an example becomes a Group."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data.builtin import BuiltinData
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.examples import Example, Text
from nemo_rl_lite.data.formats import Shape
from nemo_rl_lite.data.readers.rows import BadExample, Row


class LeftOut(Exception):
    """Raised for a row that is sound, but says that it is not to be trained on. Its message is the note."""


@dataclass(frozen=True)
class BuildInput:
    example: Example | Text
    row: Row  # that it was read from
    shape: Shape
    encoder: ChatEncoder
    max_length: int  # the caller drops or cuts a longer group

    def encode_replies(self, count: int) -> Group:
        """Tokenizes the example's context and its first `count` replies."""
        example = self.example
        if isinstance(example, Example):
            return Group(*self.encoder.encode(example.context, example.replies[:count], example.tools))
        prompt, replies = self.encoder.encode_text(example.context, example.replies[:count])
        if prompt:
            return Group(prompt, replies)
        # Nothing predicts a plain text's first token, so that is its prompt.
        (text,) = replies
        if len(text) < 2:
            raise BadExample("has no text")
        return Group(text[:1], [text[1:]])


@dataclass(frozen=True)
class Built:
    group: Group  # with no continuation, if they are yet to be sampled
    constants: dict[str, float] = field(default_factory=dict)  # they reach the loss in `pack.values`
    details: dict[str, Any] | None = None  # the other fields of a `Prompt`, which the dataset then gives instead
    notes: tuple[str, ...] = ()  # for the user; each completes "12 rows ..."


@dataclass(frozen=True)
class GroupBuilder(ABC):
    """Builds an algorithm's groups. Its fields and its module's code are part of the cache's key."""

    replies_used: ClassVar[int] = 1  # at most, of a row's
    needs_pairs: ClassVar[bool] = False
    extra_fields: ClassVar[tuple[str, ...]] = ()  # of `data.columns`, beside those of the file's format

    numeric_columns: tuple[str, ...] = field(default=(), kw_only=True)  # each is added to the constants

    @abstractmethod
    def build(self, given: BuildInput) -> Iterator[Built]:
        """Yields the examples that a row holds, usually one. Raises BadExample if it cannot be used."""

    @abstractmethod
    def builtin_data(self) -> BuiltinData:
        """Returns the rows to use when no training data is named."""

    def reply_names(self, group: Group) -> list[str] | None:
        """Names each continuation for `preview`, if they are alternative replies."""
        return None
