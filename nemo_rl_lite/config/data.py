"""The `data` section. docs/data.md explains it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl_lite.config.base import Count, Fraction, Name, Positive, Section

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
    max_rows: Count | None = None
    """Use at most this many of its examples, drawn at random; null is all."""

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


class MixedSource(DataSource):
    name: Annotated[str, Field(pattern=r"^[\w.+@ -]+$")] | None = None
    """Its name in metrics; null is the file's or the dataset's."""
    weight: Positive | None = None
    """Its share of the examples, relative to the others'."""
    columns: dict[OurField, Name | None] = {}
    """Added to `data.columns`, for this source."""

    @property
    def label(self) -> str:
        origin = self.dataset_name or self.data_path or ""
        path = Path(origin if isinstance(origin, str) else origin[0])
        return self.name or (path.name if self.dataset_name else Path(path.name.removesuffix(".gz")).stem)

    @model_validator(mode="after")
    def _names_data(self) -> Self:
        if not self.is_named:
            raise ValueError("a source needs a data_path or a dataset_name")
        return self


class DataSplit(DataSource):
    sources: list[MixedSource] = []
    """Instead, a mixture: a list of `{data_path or dataset_name, name, weight, max_rows, columns}`."""

    @property
    def is_named(self) -> bool:
        return super().is_named or bool(self.sources)

    @model_validator(mode="after")
    def _sources_are_distinct(self) -> Self:
        if self.sources and (self.data_path or self.dataset_name or self.split):
            raise ValueError("with sources, each has its own data_path or dataset_name, and split")
        labels = [source.label for source in self.sources]
        repeated = [label for label in labels if labels.count(label) > 1]
        if repeated:
            raise ValueError(f"two sources are called {repeated[0]!r}; give each a name")
        return self


class DataConfig(Section):
    train: DataSplit = DataSplit()
    validation: DataSplit = DataSplit()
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

    @property
    def is_named(self) -> bool:
        return self.train.is_named or self.validation.is_named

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
        if any(source.weight for source in self.validation.sources):
            raise ValueError("validation scores each example once, so its sources take no weight; max_rows sizes them")
        if self.train.sources and self.train.max_rows:
            raise ValueError("in a mixture, give max_rows to each of train.sources, and not to train")
        return self
