"""From the `data` config to groups of tokens, counting aloud every row that is dropped, skipped or cut."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl_lite.batch import Group
from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.builtin import builtin_rows
from nemo_rl_lite.data.chat import ChatEncoder
from nemo_rl_lite.data.files import BadRow, Row, find_files, read_rows
from nemo_rl_lite.data.pairs import parse_pair
from nemo_rl_lite.data.verifiable import verifiable_rows
from nemo_rl_lite.errors import InputError
from nemo_rl_lite.terminal import say


@dataclass(frozen=True)
class Prompt:
    """A row for GRPO."""

    ids: list[int]
    messages: list[dict[str, Any]]
    row: dict[str, Any]  # as the file has it, for rewards
    answer: str | None  # what the built-in rewards compare with
    place: str


@dataclass(frozen=True)
class Dataset:
    train: list[Any]
    validation: list[Any]

    def fingerprint(self) -> str:
        """A hash of the training tokens."""
        digest = hashlib.sha256()
        for group in self.train:
            digest.update(repr(group).encode())
        return digest.hexdigest()


def _open_rows(config: DataConfig) -> tuple[Iterable[Row], Iterable[Row] | None]:
    """Training and validation rows. A missing file is refused now; the files are read when iterated."""

    def rows_of(key: str, patterns: str | list[str]) -> Iterator[Row]:
        return (row for path in find_files(key, patterns) for row in read_rows(path))

    validation: Iterable[Row] | None = None
    if config.validation.data_path:
        validation = rows_of("data.validation.data_path", config.validation.data_path)
    if config.train.data_path:
        return rows_of("data.train.data_path", config.train.data_path), validation
    say("Data: the built-in set, since data.train.data_path is not set")
    train, builtin_validation = builtin_rows()
    return train, validation or (None if config.validation_fraction else builtin_validation)


def _encode_rows(split: str, rows: Iterable[Row], config: DataConfig, encoder: ChatEncoder, limit: int) -> list[Group]:
    groups = []
    noted: dict[str, list[str]] = defaultdict(list)  # what happened: where
    total = 0
    for row in rows:
        total += 1
        try:
            pair = parse_pair(row.value, config.columns, config.system_prompt)
            group = encoder.encode(pair)
        except BadRow as problem:
            if config.on_bad_row == "error":
                raise InputError(f"{row.place}: {problem}. data.on_bad_row=skip skips such rows") from None
            noted["skipped as bad"].append(f"{row.place}: {problem}")
            continue
        if (length := max(group.sequence_lengths)) > limit:
            if config.on_long_row == "error":
                raise InputError(f"{row.place}: has {length} tokens, over policy.max_total_sequence_length ({limit})")
            if config.on_long_row == "drop" or len(group.prompt) >= limit:
                noted[f"dropped as over policy.max_total_sequence_length ({limit})"].append(row.place)
                continue
            noted[f"cut to {limit} tokens, losing the reply's end"].append(row.place)
            group = Group(group.prompt, [reply[: limit - len(group.prompt)] for reply in group.continuations])
        if group.continuations[0] == group.continuations[1]:
            noted["with identical replies, which show no preference"].append(row.place)
        if not all(text.strip() for text in (pair.prompt[-1]["content"], pair.chosen, pair.rejected)):
            noted["with an empty prompt or reply"].append(row.place)
        groups.append(group)

    counts = "".join(f"\n  {len(places)} {what}; the first: {places[0]}" for what, places in noted.items())
    if not groups:
        raise InputError(f"data.{split}: " + (f"none of its {total} rows is left{counts}" if total else "has no rows"))
    say(f"Data, {split}: {len(groups)} of {total} rows kept{counts}")
    return groups


def _hold_out(groups: list[Group], fraction: float, seed: int) -> Dataset:
    """By prompt, so that no prompt is on both sides."""
    prompts = list(dict.fromkeys(tuple(group.prompt) for group in groups))
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise InputError(f"data.validation_fraction={fraction} leaves none of {len(prompts)} prompt(s) to train on")
    held = {prompts[index] for index in np.random.default_rng(seed).permutation(len(prompts))[:count]}
    dataset = Dataset(*([group for group in groups if (tuple(group.prompt) in held) == side] for side in (False, True)))
    say(f"Data, validation: {len(dataset.validation)} of those rows held out")
    return dataset


def load_pairs(config: DataConfig, encoder: ChatEncoder, max_length: int, seed: int) -> Dataset:
    train_rows, validation_rows = _open_rows(config)
    train = _encode_rows("train", train_rows, config, encoder, max_length)
    if validation_rows is not None:
        dataset = Dataset(train, _encode_rows("validation", validation_rows, config, encoder, max_length))
    elif config.validation_fraction:
        dataset = _hold_out(train, config.validation_fraction, seed)
    else:
        say("Data, validation: none; data.validation.data_path or data.validation_fraction gives some")
        dataset = Dataset(train, [])
    if encoder.appended_eos:
        say(f"Tokens: EOS added to {encoder.appended_eos} replies that no chat template closed")
    return dataset


def load_prompts(config: DataConfig, encoder: ChatEncoder, max_length: int, seed: int) -> Dataset:
    def prompts(rows: Iterable[Row]) -> Iterator[Prompt]:
        for row in rows:
            messages = [{"role": "user", "content": row.value.get("prompt") or row.value["question"]}]
            if system := row.value.get("system") or config.system_prompt:
                messages.insert(0, {"role": "system", "content": system})
            yield Prompt(encoder.prompt_ids(messages), messages, row.value, row.value.get("answer"), row.place)

    train, validation = _open_rows(config) if config.train.data_path else verifiable_rows()
    return Dataset(list(prompts(train)), list(prompts(validation or [])))


def batches(groups: list[Any], size: int, epochs: int, shuffle: bool, seed: int) -> Iterator[list[Any]]:
    """Every row once an epoch, so an epoch's last batch may be short. The order depends on (seed, epoch) alone."""
    for epoch in range(epochs):
        order = np.random.default_rng([seed, epoch]).permutation(len(groups)) if shuffle else np.arange(len(groups))
        for start in range(0, len(groups), size):
            yield [groups[index] for index in order[start : start + size]]
