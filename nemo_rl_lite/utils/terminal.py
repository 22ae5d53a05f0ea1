"""Messages, results and progress bars. Secrets are redacted, and text is never read as markup or control codes.

Messages go through the logger "nemo_rl_lite", and are printed on stdout unless the user has routed them elsewhere.
"""

import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from nemo_rl_lite.utils.redaction import redacted

LINE_SECONDS = 20  # between two lines that stand in for a bar
_STATUS = TextColumn("left  {task.description}", markup=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)  # looks up sys.stdout at each write


class _DefaultHandler(logging.Handler):
    """Prints messages on stdout, unless the user's handlers have taken its place."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_routed() or getattr(record, "is_on_bar", False):
            return
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        _console.print(_encodable(prefix + record.getMessage()))


_logger = logging.getLogger("nemo_rl_lite")
_logger.addHandler(_DefaultHandler())
if _logger.level == logging.NOTSET:  # the user may have set it before this import
    _logger.setLevel(logging.INFO)


def _is_routed() -> bool:
    """Whether the user has put a handler on our logger, or one on the root logger that may print."""
    if any(not isinstance(handler, _DefaultHandler) for handler in _logger.handlers):
        return True
    return _logger.propagate and any(_may_print(handler) for handler in logging.root.handlers)


def _may_print(handler: logging.Handler) -> bool:
    """Whether a handler may write to the screen. One that only keeps a copy, as test runners add, does not."""
    if isinstance(handler, logging.FileHandler | logging.NullHandler):
        return False
    return not isinstance(getattr(handler, "stream", None), io.StringIO)


def visible(text: str) -> str:
    """Spells out control characters, except line ends and tabs."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _sanitized(text: str) -> str:
    return visible(redacted(text))


def _encodable(text: str) -> str:
    """Spells out the characters that stdout's encoding lacks."""
    return text.encode(_console.encoding, "backslashreplace").decode(_console.encoding)


def say(text: str) -> None:
    """Logs a message at INFO."""
    _logger.info("%s", _sanitized(text), stacklevel=2)


def warn(text: str) -> None:
    """Logs a message at WARNING. On stdout it reads "Warning: text"."""
    _logger.warning("%s", _sanitized(text), stacklevel=2)


def print_result(text: str) -> None:
    """Prints a command's result on stdout, however logging is configured."""
    _console.print(_encodable(_sanitized(text)))


def stream_result(text: str) -> None:
    """Prints a piece of a result at once, with no line end."""
    print(_encodable(_sanitized(text)), end="", flush=True)


def say_error(text: str) -> None:
    """Prints why a command failed on stderr, however logging is configured."""
    print(_encodable(_sanitized(text)), file=sys.stderr)


def _draws_bars() -> bool:
    return _console.is_terminal and _logger.isEnabledFor(logging.INFO) and not _is_routed()


@contextmanager
def progress(total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(step, status)`, which logs a line for the step. On a terminal, a bar replaces the lines."""
    if not _draws_bars():
        yield lambda step, status: say(f"step {step}/{total}: {status}")
        return
    columns = [BarColumn(bar_width=24), MofNCompleteColumn(), TimeRemainingColumn(), _STATUS]
    # Steps can take minutes; rich's default window of 30 s would then hold too few to estimate from.
    with Progress(*columns, console=_console, refresh_per_second=1, speed_estimate_period=3600) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(step: int, status: str) -> None:
            status = _sanitized(status)
            bar.update(task, completed=step, description=_encodable(status))
            _logger.info("step %s/%s: %s", step, total, status, extra={"is_on_bar": True})  # for a user's log file

        yield show


@contextmanager
def share_done(label: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(share, status)`, which moves a transient bar on a terminal, and else logs a line now and then."""
    if _draws_bars():
        columns = [TextColumn(label, markup=False), BarColumn(bar_width=24), TimeRemainingColumn(), _STATUS]
        # No refresh thread, since the caller may fork.
        with Progress(*columns, console=_console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task("", total=1)

            def move_bar(share: float, status: str) -> None:
                bar.update(task, completed=share, description=_encodable(_sanitized(status)), refresh=True)

            yield move_bar
        return
    last_line_time = time.monotonic()

    def log_line(share: float, status: str) -> None:
        nonlocal last_line_time
        if time.monotonic() - last_line_time > LINE_SECONDS:
            last_line_time = time.monotonic()
            say(f"{label}: {share:.0%}, {status}")

    yield log_line
