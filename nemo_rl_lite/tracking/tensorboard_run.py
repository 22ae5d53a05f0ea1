"""Writes a run's metrics as TensorBoard scalars."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.schema import LoggerConfig
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.terminal import say, warn

_SUFFIX = ".nemo-rl-lite"  # tells our event files from any others in the folder


def check_tensorboard(config: LoggerConfig) -> None:
    """Raises if TensorBoard is enabled but not installed."""
    if config.tensorboard_enabled and not importlib.util.find_spec("tensorboard"):
        raise InputError("logger.tensorboard_enabled: TensorBoard is not installed; `pip install tensorboard` adds it")


@contextmanager
def tensorboard_run(folder: Path) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields `log(step, metrics)`. A failure to write is reported once, and does not stop training.

    The first call removes our earlier event files, so a resumed run must log its earlier steps again.
    """
    from torch.utils.tensorboard import SummaryWriter

    writer: Any = None
    failed = False

    def log(step: int, metrics: dict[str, float]) -> None:
        nonlocal writer, failed
        if failed:
            return
        try:
            if writer is None:
                for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                    earlier.unlink()
                writer = SummaryWriter(str(folder), flush_secs=10, filename_suffix=_SUFFIX)
                say(f"TensorBoard: writing to {folder}")
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
        except OSError as error:
            failed = True
            warn(f"TensorBoard failed, so logging to it stops; metrics.jsonl has every step: {summarize(error)}")

    try:
        yield log
    finally:
        if writer is not None:
            with suppress(OSError):
                writer.close()
