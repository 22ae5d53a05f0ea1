"""Streams rows from CSV and TSV. The separator and the header are those that give the most known column names."""

import ast
import csv
import io
import itertools
import re
import tokenize
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Self, TextIO

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import MAX_CHARACTERS, TOO_LARGE, BadExample, Gap, Row, plain_name, within_limits
from nemo_rl_lite.data.readers.summary_lines import summary_kind
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import excerpt

HEADER_LINES = 20  # the header is looked for among this many
_HEADER_CHARACTERS = 1 << 16  # of each
_MAX_LITERAL_PARTS = 100_000  # Python's parser takes up to a kilobyte for each
_OPENING = re.compile(r"""(\[\s*)?\{\s*["']""")
_KEY = re.compile(r"""["']\s*(role|from|rank|content|value|completion)\s*["']\s*:""", re.IGNORECASE)
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"rank", "completion"})
_BAD_QUOTES = 'a quoted cell does not end where it should; a " inside one is ""'


def _find_header(lines: list[str], separators: str, known_columns: Collection[str]) -> tuple[int, str]:
    """Returns the header's index in `lines`, and the separator. A tie goes to the earlier line and separator."""

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        index, separator = choice
        cells = lines[index][:_HEADER_CHARACTERS].split(separator)
        names = {plain_name(cell.strip(' "\n')) for cell in cells}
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
    counts = Counter(plain_name(column) for column in header if column.strip())
    for name, count in counts.items():
        if count > 1:
            raise InputError(f"{place}: the column {excerpt(name)} is there twice")


def _holds_messages(cell: str) -> bool:
    if not _OPENING.match(cell):
        return False
    keys = {key.lower() for key in _KEY.findall(cell)}
    return any(pair <= keys for pair in _MESSAGE_KEYS)


def _has_too_many_parts(literal: str) -> bool:
    if len(literal) <= _MAX_LITERAL_PARTS:
        return False
    tokens = tokenize.generate_tokens(io.StringIO(literal).readline)
    with suppress(tokenize.TokenError, SyntaxError):  # parsing it says more
        return any(itertools.islice(tokens, _MAX_LITERAL_PARTS, None))
    return False


def _cell_value(cell: str) -> Any:
    """Parses a cell that holds messages, as JSON or as the Python that pandas writes. Other JSON stays text."""
    if not _holds_messages(cell):
        return cell
    value = parse_json(cell)
    if not isinstance(value, BadExample):
        return value
    if _has_too_many_parts(cell):
        raise BadExample(f"a cell that is not JSON has over {_MAX_LITERAL_PARTS:,} parts; save it as JSON")
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadExample(f"a cell begins like a list of messages, but {value}") from None


def _row_value(header: list[str], cells: list[str], separator: str) -> Any:
    """Returns a row's fields by column name, or a BadExample."""
    has_extra_cells = "".join(cells[len(header) :]).strip()
    if has_extra_cells or len(cells) < len(header):
        return BadExample(
            f"has {len(cells)} cell(s) under {len(header)} column(s); a cell that holds {separator!r} needs quotes"
        )
    try:
        fields = {column: _cell_value(cell) for column, cell in zip(header, cells, strict=False) if column.strip()}
    except BadExample as problem:
        return problem.with_traceback(None)  # which would keep the cells in memory
    return within_limits(fields)


def _bounded_lines(name: str, text: TextIO) -> Iterator[str]:
    lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")


class _Records:
    """Splits lines into records, each of which may span lines but not pass the limit on a row's size."""

    def __init__(self, name: str, lines: Iterator[str], first_line: int, **dialect: Any) -> None:
        self._name = name
        self._first_line = first_line
        self._reader = csv.reader(self._counted(lines), strict=True, **dialect)
        self.place = ""  # where the latest record starts
        self.size = 0  # its characters

    def _counted(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self.size += len(line)
            if self.size > MAX_CHARACTERS:
                raise InputError(f"{self.place}: {TOO_LARGE}")
            yield line

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[str]:
        self.place = f"{self._name}, line {self._first_line + self._reader.line_num}"
        self.size = 0
        try:
            return next(self._reader)
        except csv.Error:
            raise InputError(f"{self.place}: {_BAD_QUOTES}") from None


def _rows(records: _Records, separator: str, warn: Callable[[str], None]) -> Iterator[Row]:
    header = next(records)
    while header and not header[-1].strip():
        header.pop()
    _check_no_repeats(header, records.place)
    gap = Gap()
    number = 0
    for cells in records:
        is_repeat = cells[: len(header)] == header
        if is_repeat:
            warn(f"{records.place} repeats the header, and is left out")
        if is_repeat or not "".join(cells).strip():
            gap.add(records.size, records.place)
            continue
        gap.close()
        number += 1
        kind = summary_kind(cells, number)
        if kind:
            shown = excerpt(separator.join(cells))
            warn(f"{records.place} looks like {kind} ({shown}); unless you delete it, it is read as an example")
        yield Row(records.place, _row_value(header, cells, separator))


def read_csv(name: str, text: TextIO, known_columns: Collection[str], warn: Callable[[str], None]) -> Iterator[Row]:
    """Yields the rows under the header. Blank rows and repeats of the header are skipped."""
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    lines = _bounded_lines(name, text)
    top = list(itertools.islice(lines, HEADER_LINES))
    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    header_index, separator = _find_header(top, separators, known_columns)
    header_line = header_index + 1
    if any(above.strip(f' "\n{separator}') for above in top[:header_index]):
        warn(f"the header of {name} is on line {header_line}; what is above it is left out")
    records = _Records(
        name,
        itertools.chain(top[header_index:], lines),
        header_line,
        delimiter=separator,
        skipinitialspace=_has_spaces_after_separators(top[header_index], separator),
    )
    return _rows(records, separator, warn)
