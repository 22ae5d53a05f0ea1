"""The `data` section. docs/data.md explains it."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl_lite.config.base import Count, Fraction, Name, Section

OurField = Literal[
    "messages",
    "prompt",
    "input",
    "completion",
    "chosen",
    "rejected",
    "text",
    "answer",
    "label",
    "system",
    "tools",
    "chat_template_kwargs",
]
SpecialTokens = Literal["auto", "text", "parse"]

ScoredTurns = Literal["auto", "all", "last"]


class DataSource(Section):
    data_path: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    """A file, glob or list; see docs/data.md."""
    dataset_name: Name | None = None
    """Instead, a hub dataset."""
    subset: Name | None = None
    """Which of the hub dataset's configurations."""
    split: Name | None = None
    """Of a hub or a saved dataset; null is `train` or `validation`."""

    @property
    def is_named(self) -> bool:
        return bool(self.data_path or self.dataset_name)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.data_path and self.dataset_name:
            raise ValueError("set either data_path or dataset_name, not both")
        if (self.subset and not self.dataset_name) or (self.split and not self.is_named):
            raise ValueError("subset and split choose from a dataset; dataset_name names one")
        return self


class DataConfig(Section):
    train: DataSource = DataSource()
    validation: DataSource = DataSource()
    validation_fraction: Fraction = 0.0
    """Instead, hold out this share of the training prompts."""
    columns: dict[OurField, Name | None] = {}
    """Maps our fields to the file's columns."""
    encoding: Name | None = None
    """That of text files with no byte-order mark; null is UTF-8."""
    system_prompt: str | None = None
    """For examples that have none."""
    special_tokens: SpecialTokens = "auto"
    """What becomes of a special token's text in the data: `auto`, always `text`, or always the token (`parse`)."""
    shuffle: bool = True
    """A new order each epoch; false keeps the file's."""
    on_bad_row: Literal["error", "skip"] = "error"
    """`error` or `skip`."""
    on_long_row: Literal["drop", "truncate", "error"] = "drop"
    """`drop`, `truncate` or `error`."""
    num_workers: Count | None = None
    """Processes that tokenize; null is one a core, up to 16."""
    cache_dir: Name | None = None
    """Where tokenized examples are kept; null is `nemo-rl-lite/data` in `$XDG_CACHE_HOME` or `~/.cache`."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("should be a text encoding, such as cp1252") from None
        return name

    @model_validator(mode="after")
    def _one_source_of_validation(self) -> Self:
        if self.validation.is_named and self.validation_fraction:
            raise ValueError("set either data.validation or data.validation_fraction, not both")
        return self
