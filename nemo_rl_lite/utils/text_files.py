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
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Failures to read it, now or later, name the file."""
    try:
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _undecodable_line(stream: IO[bytes], encoding: str) -> int:
    stream.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)("replace"), 1
    while chunk := stream.read(1 << 20):
        before, found, _ = decoder.decode(chunk).partition("\ufffd")
        line += before.count("\n")
        if found:
            break
    return line


@contextmanager
def as_text(file: io.BufferedReader, encoding: str | None = None, hint: str = "") -> Iterator[TextIO]:
    """Unzipped, with "\\n" line ends. A byte-order mark wins over `encoding`; with neither, it must be UTF-8.

    Nothing is guessed, since the Windows code pages read any bytes and a wrong one changes the text unnoticed.
    """
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    start = stream.peek(4096)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    if b"\0" in start and not (marked or encoding):
        raise InputError(f"{file.name}: holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8{hint}")
    encoding = marked or encoding or "utf-8"
    text = io.TextIOWrapper(stream, encoding)
    try:
        yield text
    except UnicodeError:
        line, name = _undecodable_line(stream, encoding), encoding.upper().removesuffix("-SIG")
        raise InputError(f"{file.name}, line {line}: not {name} text; save the file as UTF-8{hint}") from None
    finally:
        if not text.closed:
            text.detach()  # the file is the caller's to close


def read_text(path: Path) -> str:
    with open_binary(path) as file, as_text(file) as text:
        return text.read()
