"""Everything that is printed. Users' text is never read as markup or as control codes, and secrets are left out."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from nemo_rl_lite.utils.redaction import redacted

LINE_SECONDS = 20
_STATUS = TextColumn("left  {task.description}", markup=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def visible(text: str) -> str:
    """With control characters spelt out. Line ends and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _escaped(text: str) -> str:
    return visible(redacted(text)).encode(_console.encoding, "backslashreplace").decode(_console.encoding)


def say(text: str) -> None:
    _console.print(_escaped(text))


def say_error(text: str) -> None:
    print(_escaped(text), file=sys.stderr)


@contextmanager
def progress(total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(step, status)`, which moves a bar on a terminal and prints a line elsewhere."""
    if not _console.is_terminal:
        yield lambda step, status: say(f"step {step}/{total}: {status}")
        return
    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TimeRemainingColumn(), _STATUS
    # Steps can take minutes; rich's default window of 30 s would then hold too few to estimate from.
    with Progress(*columns, console=_console, refresh_per_second=1, speed_estimate_period=3600) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda step, status: bar.update(task, completed=step, description=_escaped(status))


@contextmanager
def share_done(label: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(share, status)`: a bar that vanishes on a terminal, and elsewhere a line now and then."""
    if _console.is_terminal:
        columns = TextColumn(label), BarColumn(bar_width=24), TimeRemainingColumn(), _STATUS
        with Progress(*columns, console=_console, transient=True, auto_refresh=False) as bar:  # no thread, for fork
            task = bar.add_task("", total=1)
            yield lambda share, status: bar.update(task, completed=share, description=status, refresh=True)
        return
    last = time.monotonic()

    def show(share: float, status: str) -> None:
        nonlocal last
        if time.monotonic() - last > LINE_SECONDS:
            last = time.monotonic()
            say(f"{label}: {share:.0%}, {status}")

    yield show
