"""Loads an algorithm's examples as the `data` config says, and reports every row that is dropped, skipped or cut."""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nemo_rl_lite.config.data import DataConfig, DataSplit
from nemo_rl_lite.data.cache import load_or_prepare
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.mixture import Mixture
from nemo_rl_lite.data.readers.sources import Source, find_sources, in_memory
from nemo_rl_lite.data.records import SCHEMA, Prompt, Recipe, Recorder, from_record
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say

Rows = Mapping[str, Any]  # a program's own data, under "train" and "validation"
_SOURCE = "source"  # a further column, in a mixture


class Examples(Sequence[Any]):
    """Groups, or Prompts, each read from a memory-mapped table when it is asked for."""

    def __init__(self, table: pa.Table, indices: np.ndarray | None = None) -> None:
        self._table = table
        self._indices = np.arange(len(table)) if indices is None else indices

    @classmethod
    def joined(cls, sources: Mapping[str, "Examples"]) -> "Examples":
        """Lays the sources' examples end to end, and copies none."""
        tables = [own._table.append_column(_SOURCE, pa.repeat(name, len(own._table))) for name, own in sources.items()]
        starts = np.cumsum([0, *map(len, tables)])
        indices = [start + own._indices for start, own in zip(starts, sources.values(), strict=False)]
        return cls(pa.concat_tables(tables), np.concatenate(indices))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        """Returns one example, or Examples for a slice or an array."""
        if isinstance(index, slice | np.ndarray):
            return Examples(self._table, self._indices[index])
        row = int(self._indices[index])
        record = {name: self._table[name][row].as_py() for name in self._table.column_names}
        example = from_record(record)
        return replace(example, source=record.get(_SOURCE)) if isinstance(example, Prompt) else example

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()[self._indices]

    def by_source(self) -> dict[str, list[int]]:
        """Returns the indices of each source's examples, if these are of a mixture."""
        if _SOURCE not in self._table.column_names:
            return {}
        sources = self.column(_SOURCE)
        return {name: np.flatnonzero(sources == name).tolist() for name in dict.fromkeys(sources)}


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    largest_id: int
    fingerprint: str  # of the training tokens
    note_counts: dict[str, int]  # of the training rows
    mixture: Mixture | None = None  # of the training examples
    validation_sources: dict[str, list[int]] = field(default_factory=dict)


class _Part(NamedTuple):
    """One source of a mixture, or all of a split that is none."""

    name: str
    sources: list[Source]
    columns: dict[Any, str | None]
    max_rows: int | None = None
    weight: float | None = None


def _find_parts(split: str, config: DataConfig, rows: Rows) -> list[_Part]:
    settings: DataSplit = getattr(config, split)
    key = f"data.{split}"
    if rows.get(split) is not None:
        if settings.is_named:
            raise InputError(f"{key} names data, and so does the argument {split}; keep one")
        return [_Part("", [in_memory(split, rows[split])], config.columns)]
    if not settings.sources:
        return [_Part("", find_sources(key, settings, config), config.columns)] if settings.is_named else []
    return [
        _Part(one.label, find_sources(key, one, config), config.columns | one.columns, one.max_rows, one.weight)
        for one in settings.sources
    ]


def _tokenize(split: str, part: _Part, recorder: Recorder, config: DataConfig) -> Dataset:
    recorder = Recorder(replace(recorder.recipe, columns=part.columns), recorder.encoder)
    table, summary, was_cached = load_or_prepare(part.sources, recorder, config)
    for shape, names in summary.shapes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        say(f"Data, {split}: {names[0]}{others}, read as {shape}")
    counts = "".join(f"\n  {count} {what}; the first: {summary.firsts[what]}" for what, count in summary.counts.items())
    if not summary.kept:
        problem = f"none of its {summary.rows} rows is left{counts}" if summary.rows else "has no rows"
        raise InputError(f"data.{split}{part.name and f', source {part.name}'}: {problem}")
    origin = ", from the cache" if was_cached else ""
    say(f"Data, {split}: {summary.kept} of {summary.rows} rows kept{origin}{counts}")
    no_examples = Examples(SCHEMA.empty_table())
    dataset = Dataset(Examples(table), no_examples, summary.largest_id, summary.tokens_sha256, summary.counts)
    return _with_cap(dataset, part.max_rows, split)


def _extended(fingerprint: str, choice: bytes) -> str:
    return hashlib.sha256(fingerprint.encode() + choice).hexdigest()


def _capped(examples: Examples, limit: int | None, split: str) -> Examples:
    """Draws at most `limit` examples. Every run gets the same ones, so that runs with other seeds compare."""
    if limit is None or limit >= len(examples):
        return examples
    say(f"Data, {split}: {limit} of those {len(examples)} examples drawn, for max_rows")
    return examples[np.sort(np.random.default_rng(0).permutation(len(examples))[:limit])]


def _with_cap(dataset: Dataset, limit: int | None, split: str) -> Dataset:
    train = _capped(dataset.train, limit, split)
    if train is dataset.train:
        return dataset
    return replace(dataset, train=train, fingerprint=_extended(dataset.fingerprint, str(limit).encode()))


def _load_split(split: str, parts: list[_Part], recorder: Recorder, config: DataConfig) -> Dataset:
    """Returns a split's examples as `train`."""
    datasets = [_tokenize(split, part, recorder, config) for part in parts]
    if len(datasets) == 1:
        return _with_cap(datasets[0], getattr(config, split).max_rows, split)
    joined = Dataset(
        train=Examples.joined({part.name: own.train for part, own in zip(parts, datasets, strict=True)}),
        validation=datasets[0].validation,
        largest_id=max(own.largest_id for own in datasets),
        fingerprint=functools.reduce(_extended, (own.fingerprint.encode() for own in datasets), ""),
        note_counts=sum((Counter(own.note_counts) for own in datasets), Counter()),
    )
    return _with_cap(joined, getattr(config, split).max_rows, split)


def _hold_out(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Splits off validation examples by prompt, from each source of a mixture, so that no prompt is on both sides."""
    hashes = dataset.train.column("prompt_hash")
    held = np.zeros(len(hashes), dtype=bool)
    for indices in dataset.train.by_source().values() or [slice(None)]:
        prompts = np.unique(hashes[indices])
        count = max(1, round(fraction * len(prompts)))
        held |= np.isin(hashes, np.random.default_rng(seed).permutation(prompts)[:count])
        if held[indices].all():
            raise InputError(f"data.validation_fraction={fraction} leaves none of {len(prompts)} prompt(s) to train on")
    say(f"Data, validation: {held.sum()} of those examples held out")
    fingerprint = _extended(dataset.fingerprint, held.tobytes())
    return replace(dataset, train=dataset.train[~held], validation=dataset.train[held], fingerprint=fingerprint)


def _mixed(dataset: Dataset, parts: list[_Part]) -> Dataset:
    """Gives the training examples of several sources their shares."""
    if len(parts) == 1:
        return dataset
    sizes = {name: len(indices) for name, indices in dataset.train.by_source().items()}
    mixture = Mixture.of(list(sizes), list(sizes.values()), [part.weight for part in parts])
    for name, size, draws in zip(mixture.names, mixture.sizes, mixture.draws, strict=True):
        if not draws:
            raise InputError(f"data.train.sources: the weight of {name} is too small for one example in an epoch")
        share = draws / len(dataset.train)
        say(f"Mixture: {share:.1%} from {name}, each of whose {size} examples comes {draws / size:.3g} times an epoch")
    return replace(dataset, mixture=mixture, fingerprint=_extended(dataset.fingerprint, str(mixture.draws).encode()))


def _with_validation(dataset: Dataset, examples: Examples) -> Dataset:
    return replace(dataset, validation=examples, validation_sources=examples.by_source())


def load_dataset(
    config: DataConfig,
    recipe: Recipe,
    encoder: ChatEncoder,
    seed: int,
    evaluates: bool = False,
    rows: Rows | None = None,
) -> Dataset:
    """Loads the training and validation examples. The settings of `config` are added to `recipe`."""
    shared = config.model_dump(include={"encoding", "system_prompt", "on_bad_row", "on_long_row"})
    recorder = Recorder(replace(recipe, **shared), encoder)
    validation = _find_parts("validation", config, rows or {})
    if evaluates and validation:  # the training data is not even read
        dataset = _load_split("validation", validation, recorder, config)
        return _with_validation(dataset, dataset.train)
    if validation and config.validation_fraction:
        raise InputError("data.validation_fraction is set, and so is the argument validation; keep one")
    train = _find_parts("train", config, rows or {})
    if evaluates and train and not config.validation_fraction:
        raise InputError("eval scores the validation data; name it with data.validation.data_path, not data.train")
    if not train:
        if recipe.builder.numeric_columns:
            needed = ", ".join(recipe.builder.numeric_columns)
            raise InputError(f"data.train.data_path: name a file; the built-in set has no column {needed}")
        say("Data: the built-in set, since no training data is named")
        builtin = recipe.builder.builtin_data()
        train = [_Part("", [in_memory("built-in", builtin.train)], {})]
        if not (validation or config.validation_fraction):
            validation = [_Part("", [in_memory("built-in validation", builtin.validation)], {})]

    dataset = _load_split("train", train, recorder, config)
    if config.validation_fraction:
        dataset = _hold_out(dataset, config.validation_fraction, seed)
        held = _capped(dataset.validation, config.validation.max_rows, "validation")
        return _with_validation(_mixed(dataset, train), held)
    dataset = _mixed(dataset, train)
    if not validation:
        say("Data, validation: none; data.validation.data_path or data.validation_fraction gives some")
        return dataset
    other = _load_split("validation", validation, recorder, config)
    leaked = np.isin(other.train.column("prompt_hash"), dataset.train.column("prompt_hash")).sum()
    if leaked:
        say(f"  {leaked} with a prompt that is in the training data too, which flatters the result")
    return _with_validation(replace(dataset, largest_id=max(dataset.largest_id, other.largest_id)), other.train)
