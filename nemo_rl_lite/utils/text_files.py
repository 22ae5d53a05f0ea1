"""Opens users' text files in the encodings that editors save them in."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from nemo_rl_lite.utils.errors import InputError

# UTF-32's marks come first, because the little-endian one begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file. A failure to read it, now or within the block, becomes an InputError that names it."""
    try:
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {reason}") from None


def _undecodable_line(stream: IO[bytes], encoding: str) -> int:
    """Returns the number of the first line that is not valid in the encoding."""
    stream.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    line = 1
    while chunk := stream.read(1 << 20):
        before, found, _ = decoder.decode(chunk).partition("\ufffd")
        line += before.count("\n")
        if found:
            break
    return line


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    return None


@contextmanager
def as_text(file: io.BufferedReader, encoding: str | None = None, hint: str = "") -> Iterator[TextIO]:
    """Decodes a file, gzipped or not, to text with "\\n" line ends. `hint` is appended to an error's message.

    A byte-order mark overrides `encoding`; with neither, the file must be UTF-8. Nothing is guessed, since the Windows
    code pages accept any bytes and a wrong one changes the text unnoticed.
    """
    is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
    start = stream.peek(4096)
    encoding = _marked_encoding(start) or encoding
    if b"\0" in start and not encoding:
        raise InputError(f"{file.name}: holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8{hint}")
    encoding = encoding or "utf-8"
    text = io.TextIOWrapper(stream, encoding)
    try:
        yield text
    except UnicodeError:
        line = _undecodable_line(stream, encoding)
        name = encoding.upper().removesuffix("-SIG")
        raise InputError(f"{file.name}, line {line}: not {name} text; save the file as UTF-8{hint}") from None
    finally:
        if not text.closed:
            text.detach()  # the file is the caller's to close


def read_text(path: Path) -> str:
    with open_binary(path) as file, as_text(file) as text:
        return text.read()
