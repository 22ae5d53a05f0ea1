"""Streams rows from CSV and TSV. The separator and the header are those that give the most known column names."""

import ast
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import MAX_CHARACTERS, TOO_LARGE, BadExample, Row, plain_name, within_limits
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say

HEADER_LINES = 20  # the header is looked for among this many
_OPENING = re.compile(r"""(\[\s*)?\{\s*["']""")
_KEY = re.compile(r"""["']\s*(role|from|rank|content|value|completion)\s*["']\s*:""", re.IGNORECASE)
_KEYS_OF_MESSAGES = {"role", "content"}, {"from", "value"}, {"rank", "completion"}


def _find_header(lines: list[str], separators: str, known: Collection[str]) -> tuple[int, str]:
    """The header's index, and the separator."""

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        names = {plain_name(cell.strip(' "\n')) for cell in lines[choice[0]].split(choice[1])} - {""}
        found = len(names.intersection(known))
        return found, len(names) if found or choice[0] == 0 else 0

    return max(itertools.product(range(len(lines)), separators), key=merit)


def _cell_value(cell: str) -> Any:
    """A cell can hold messages, as JSON or as the Python that pandas writes. Other JSON stays text."""
    keys = {key.lower() for key in _KEY.findall(cell)} if _OPENING.match(cell) else set()
    if not any(pair <= keys for pair in _KEYS_OF_MESSAGES):
        return cell
    if not isinstance(value := parse_json(cell), BadExample):
        return value
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadExample(f"a cell begins like a list of messages, but {value}") from None


def _row(header: list[str], cells: list[str], separator: str) -> Any:
    if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < len(header):
        return BadExample(
            f"has {len(cells)} cell(s) under {len(header)} column(s); a cell that holds {separator!r} needs quotes"
        )
    try:
        return within_limits(
            {name: _cell_value(cell) for name, cell in zip(header, cells, strict=False) if name.strip()}
        )
    except BadExample as problem:
        return problem


def _bounded_lines(name: str, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")


def read_csv(name: str, text: TextIO, known: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    lines = _bounded_lines(name, text)
    top = list(itertools.islice(lines, HEADER_LINES))
    skipped, separator = _find_header(top, "\t,;|" if ".tsv" in name.lower() else ",;\t|", known)
    if any(line.strip(f' "\n{separator}') for line in top[:skipped]):
        say(f"Data: the header of {name} is on line {skipped + 1}; what is above it is left out")
    # Where every name in the header has a space before it, the cells were typed that way too.
    spaced = separator in top[skipped] and all(part.startswith(" ") for part in top[skipped].split(separator)[1:])
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        header = next(reader)
        while header and not header[-1].strip():
            header.pop()
        names = [plain_name(column) for column in header if column.strip()]
        if len(set(names)) < len(names):
            raise InputError(f"{name}, line {line}: the column {max(names, key=names.count)!r} is there twice")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if cells[: len(header)] == header:
                say(f"Data: {name}, line {line} repeats the header, and is left out")
            elif any(cell.strip() for cell in cells):
                yield Row(f"{name}, line {line}", _row(header, cells, separator))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = (
            TOO_LARGE if "limit" in str(error) else 'a quoted cell does not end where it should; a " inside one is ""'
        )
        raise InputError(f"{name}, line {line}: {problem}") from None
