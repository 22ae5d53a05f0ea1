"""Shows the data as a run would read it, without loading any weights."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.algorithms.job import load_data
from nemo_rl_lite.batch import Group
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.utils.terminal import say

ROWS = 3


def _spans(row: Group | Prompt, is_pair: bool) -> Iterator[tuple[str, Sequence[int]]]:
    if isinstance(row, Prompt):
        yield "prompt", row.ids
        return
    yield "prompt", row.prompt
    for index, ids in enumerate(row.continuations):
        mask = row.masks[index] if row.masks else [True] * len(ids)
        label = f"SCORED, {('chosen', 'rejected')[index]}" if is_pair else "SCORED"
        if index and not is_pair:
            yield "prompt again", row.prompt
        for scored, run in itertools.groupby(zip(mask, ids, strict=True), key=lambda pair: pair[0]):
            yield label if scored else "context", [token for _, token in run]


def _render(row: Group | Prompt, is_pair: bool, tokenizer: PreTrainedTokenizerBase) -> str:
    # Quoted, one span a line, so that no text in a row can pass for one of the labels.
    lines = [
        f"  {label:>16} {len(ids):>5}  {tokenizer.decode(ids, clean_up_tokenization_spaces=False)!r}"
        for label, ids in _spans(row, is_pair)
    ]
    return "\n".join(lines + ([f"  {'answer':>16} {'':>5}  {row.answer!r}"] if isinstance(row, Prompt) else []))


def run_preview(config: RunConfig) -> None:
    encoder, dataset, _ = load_data(config)
    for split, rows in (("train", dataset.train), ("validation", dataset.validation)):
        if rows:
            low, middle, high, most = np.percentile(rows.column("length"), [0, 50, 95, 100], method="higher")
            say(f"Lengths, {split}: shortest {low}, median {middle}, 95th percentile {high}, longest {most} tokens")
    for number, row in enumerate(dataset.train[:ROWS], 1):
        say(f"Row {number} (part, tokens, text):\n{_render(row, config.algorithm == 'dpo', encoder.tokenizer)}")
