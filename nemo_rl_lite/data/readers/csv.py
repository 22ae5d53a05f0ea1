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
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"rank", "completion"})
_BAD_QUOTES = 'a quoted cell does not end where it should; a " inside one is ""'


def _find_header(lines: list[str], separators: str, known_columns: Collection[str]) -> tuple[int, str]:
    """Returns the header's index in `lines`, and the separator. A tie goes to the earlier line and separator."""

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        index, separator = choice
        names = {plain_name(cell.strip(' "\n')) for cell in lines[index].split(separator)}
        names.discard("")
        known_names = names.intersection(known_columns)
        if index > 0 and not known_names:  # only the first line can be a header of unknown names
            return 0, 0
        return len(known_names), len(names)

    return max(itertools.product(range(len(lines)), separators), key=score)


def _has_spaces_after_separators(header_line: str, separator: str) -> bool:
    """Whether the header is typed as "a, b, c". The cells then are too, and those spaces are not data."""
    later_names = header_line.split(separator)[1:]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _check_no_repeats(header: list[str], place: str) -> None:
    names = [plain_name(column) for column in header if column.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{place}: the column {max(names, key=names.count)!r} is there twice")


def _holds_messages(cell: str) -> bool:
    if not _OPENING.match(cell):
        return False
    keys = {key.lower() for key in _KEY.findall(cell)}
    return any(pair <= keys for pair in _MESSAGE_KEYS)


def _cell_value(cell: str) -> Any:
    """Parses a cell that holds messages, as JSON or as the Python that pandas writes. Other JSON stays text."""
    if not _holds_messages(cell):
        return cell
    value = parse_json(cell)
    if not isinstance(value, BadExample):
        return value
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadExample(f"a cell begins like a list of messages, but {value}") from None


def _row_value(header: list[str], cells: list[str], separator: str) -> Any:
    """Returns a row's fields by column name, or a BadExample."""
    has_extra_cells = any(cell.strip() for cell in cells[len(header) :])
    if has_extra_cells or len(cells) < len(header):
        return BadExample(
            f"has {len(cells)} cell(s) under {len(header)} column(s); a cell that holds {separator!r} needs quotes"
        )
    try:
        fields = {column: _cell_value(cell) for column, cell in zip(header, cells, strict=False) if column.strip()}
    except BadExample as problem:
        return problem
    return within_limits(fields)


def _bounded_lines(name: str, text: TextIO) -> Iterator[str]:
    lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")


def read_csv(name: str, text: TextIO, known_columns: Collection[str]) -> Iterator[Row]:
    """Yields the rows under the header. Blank rows and repeats of the header are skipped."""
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    lines = _bounded_lines(name, text)
    top = list(itertools.islice(lines, HEADER_LINES))
    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    header_index, separator = _find_header(top, separators, known_columns)
    header_line = header_index + 1
    if any(above.strip(f' "\n{separator}') for above in top[:header_index]):
        say(f"Data: the header of {name} is on line {header_line}; what is above it is left out")

    reader = csv.reader(
        itertools.chain(top[header_index:], lines),
        delimiter=separator,
        skipinitialspace=_has_spaces_after_separators(top[header_index], separator),
        strict=True,
    )
    line = header_line  # where the row being read starts; a row can span lines
    try:
        header = next(reader)
        while header and not header[-1].strip():
            header.pop()
        _check_no_repeats(header, f"{name}, line {line}")
        line = header_line + reader.line_num
        for cells in reader:
            if cells[: len(header)] == header:
                say(f"Data: {name}, line {line} repeats the header, and is left out")
            elif any(cell.strip() for cell in cells):
                yield Row(f"{name}, line {line}", _row_value(header, cells, separator))
            line = header_line + reader.line_num
    except csv.Error as error:
        problem = TOO_LARGE if "limit" in str(error) else _BAD_QUOTES  # csv has one error class for both
        raise InputError(f"{name}, line {line}: {problem}") from None
