"""Shows the data as a run would read it, without loading any weights."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nemo_rl_lite.batch import Group
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.runner.prepare import LoadedData, load_data
from nemo_rl_lite.utils.terminal import print_result

EXAMPLES = 3


def _spans(group: Group, reply_names: list[str] | None) -> Iterator[tuple[str, Sequence[int]]]:
    """Yields each run of tokens with its label."""
    yield "prompt", group.prompt
    for index, ids in enumerate(group.continuations):
        if index and not reply_names:
            yield "prompt again", group.prompt
        label = f"SCORED, {reply_names[index]}" if reply_names else "SCORED"
        mask = group.masks[index] if group.masks else [True] * len(ids)
        for is_scored, run in itertools.groupby(zip(mask, ids, strict=True), key=lambda pair: pair[0]):
            yield label if is_scored else "context", [token for _, token in run]


def _line(label: str, count: int | str, text: str | None) -> str:
    return f"  {label:>19} {count:>5}  {text!r}"  # quoted, so that no text in an example can pass for a label


def _render(example: Group | Prompt, data: LoadedData) -> str:
    def decoded(ids: Sequence[int]) -> str:
        return data.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    if isinstance(example, Prompt):
        lines = [_line("prompt", len(example.ids), decoded(example.ids)), _line("answer", "", example.answer)]
    else:
        spans = _spans(example, data.builder.reply_names(example))
        lines = [_line(label, len(ids), decoded(ids)) for label, ids in spans]
    return "\n".join(lines)


def run_preview(config: RunConfig) -> None:
    data = load_data(config)
    for split, examples in (("train", data.dataset.train), ("validation", data.dataset.validation)):
        if examples:
            low, middle, high, most = np.percentile(examples.column("length"), [0, 50, 95, 100], method="higher")
            lengths = f"shortest {low}, median {middle}, 95th percentile {high}, longest {most} tokens"
            print_result(f"Lengths, {split}: {lengths}")
    for number, example in enumerate(data.dataset.train[:EXAMPLES], 1):
        print_result(f"Example {number} (part, tokens, text):\n{_render(example, data)}")
