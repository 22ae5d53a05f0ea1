"""Loads an algorithm's examples as the `data` config says, and reports every row that is dropped, skipped or cut."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.cache import load_or_prepare
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.readers.sources import Source, find_sources, listed
from nemo_rl_lite.data.records import SCHEMA, Recipe, Recorder, from_record
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say


class Examples(Sequence[Any]):
    """Groups, or Prompts, each read from a memory-mapped table when it is asked for."""

    def __init__(self, table: pa.Table, indices: np.ndarray | None = None) -> None:
        self._table = table
        self._indices = np.arange(len(table)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        """Returns one example, or Examples for a slice or an array."""
        if isinstance(index, slice | np.ndarray):
            return Examples(self._table, self._indices[index])
        row = int(self._indices[index])
        return from_record({name: self._table[name][row].as_py() for name in SCHEMA.names})

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()[self._indices]


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    largest_id: int
    fingerprint: str  # of the training tokens
    note_counts: dict[str, int]  # of the training rows


def _load_split(split: str, sources: Sequence[Source], recorder: Recorder, config: DataConfig) -> Dataset:
    table, summary, was_cached = load_or_prepare(sources, recorder, config)
    for shape, names in summary.shapes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        say(f"Data, {split}: {names[0]}{others}, read as {shape}")
    counts = "".join(f"\n  {count} {what}; the first: {summary.firsts[what]}" for what, count in summary.counts.items())
    if not summary.kept:
        problem = f"none of its {summary.rows} rows is left{counts}" if summary.rows else "has no rows"
        raise InputError(f"data.{split}: {problem}")
    origin = ", from the cache" if was_cached else ""
    say(f"Data, {split}: {summary.kept} of {summary.rows} rows kept{origin}{counts}")
    return Dataset(
        Examples(table), Examples(SCHEMA.empty_table()), summary.largest_id, summary.tokens_sha256, summary.counts
    )


def _hold_out(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Splits off validation examples by prompt, so that no prompt is on both sides."""
    hashes = dataset.train.column("prompt_hash")
    prompts = np.unique(hashes)
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise InputError(f"data.validation_fraction={fraction} leaves none of {len(prompts)} prompt(s) to train on")
    held = np.isin(hashes, np.random.default_rng(seed).permutation(prompts)[:count])
    say(f"Data, validation: {held.sum()} of those examples held out")
    fingerprint = hashlib.sha256(dataset.fingerprint.encode() + held.tobytes()).hexdigest()
    return replace(dataset, train=dataset.train[~held], validation=dataset.train[held], fingerprint=fingerprint)


def load_dataset(
    config: DataConfig, recipe: Recipe, encoder: ChatEncoder, seed: int, evaluates: bool = False
) -> Dataset:
    """Loads the training and validation examples. The settings of `config` are added to `recipe`."""
    shared = config.model_dump(include={"columns", "encoding", "system_prompt", "on_bad_row", "on_long_row"})
    recorder = Recorder(replace(recipe, **shared), encoder)
    validation_recorder = recorder
    validation = find_sources("data.validation", config.validation, config)
    if evaluates and validation:  # the training data is not even read
        dataset = _load_split("validation", validation, recorder, config)
        return replace(dataset, validation=dataset.train)
    train = find_sources("data.train", config.train, config)
    if evaluates and train and not config.validation_fraction:
        raise InputError("eval scores the validation data; name it with data.validation.data_path, not data.train")
    if not train:
        if recipe.builder.numeric_columns:
            needed = ", ".join(recipe.builder.numeric_columns)
            raise InputError(f"data.train.data_path: name a file; the built-in set has no column {needed}")
        say("Data: the built-in set, since no training data is named")
        builtin = recipe.builder.builtin_data()
        train = [listed("built-in", builtin.train)]
        recorder = Recorder(replace(recorder.recipe, columns={}), encoder)
        if not (validation or config.validation_fraction):
            validation = [listed("built-in validation", builtin.validation)]
            validation_recorder = recorder

    dataset = _load_split("train", train, recorder, config)
    if config.validation_fraction:
        return _hold_out(dataset, config.validation_fraction, seed)
    if not validation:
        say("Data, validation: none; data.validation.data_path or data.validation_fraction gives some")
        return dataset
    other = _load_split("validation", validation, validation_recorder, config)
    leaked = np.isin(other.train.column("prompt_hash"), dataset.train.column("prompt_hash")).sum()
    if leaked:
        say(f"  {leaked} with a prompt that is in the training data too, which flatters the result")
    return replace(dataset, validation=other.train, largest_id=max(dataset.largest_id, other.largest_id))


@functools.lru_cache(maxsize=2)
def _order(count: int, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count) if shuffle else np.arange(count)


def indices_of_step(step: int, count: int, size: int, shuffle: bool, seed: int) -> list[int]:
    """Returns a step's examples, from its number alone. Each comes once an epoch, so the last batch may be short."""
    epoch, batch = divmod(step - 1, math.ceil(count / size))
    return _order(count, shuffle, seed, epoch)[batch * size : (batch + 1) * size].tolist()
