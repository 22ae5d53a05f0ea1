"""Writes a run's metrics as TensorBoard's scalars."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_rl_lite.config.schema import LoggerConfig
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.terminal import say


def check_tensorboard(config: LoggerConfig) -> None:
    if config.tensorboard_enabled and not importlib.util.find_spec("tensorboard"):
        raise InputError("logger.tensorboard_enabled: TensorBoard is not installed; `pip install tensorboard` adds it")


@contextmanager
def tensorboard_run(folder: Path) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields `log(step, metrics)`. It starts afresh, so a resumed run must log its earlier steps again."""
    from torch.utils.tensorboard import SummaryWriter

    writer, is_well = None, True

    def log(step: int, metrics: dict[str, float]) -> None:
        nonlocal writer, is_well
        try:
            if is_well and not writer:
                for earlier in folder.glob("events.out.tfevents.*.nemo-rl-lite"):
                    earlier.unlink()
                writer = SummaryWriter(str(folder), flush_secs=10, filename_suffix=".nemo-rl-lite")
                say(f"TensorBoard: writing to {folder}")
            for name, value in metrics.items() if writer and is_well else ():
                writer.add_scalar(name, value, step)  # type: ignore[union-attr]
        except OSError as error:
            is_well = False
            say(f"Warning: TensorBoard gets no more; metrics.jsonl has every step: {summarize(error)}")

    try:
        yield log
    finally:
        if writer:
            with suppress(OSError):
                writer.close()
