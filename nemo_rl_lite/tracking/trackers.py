"""Sends each step's metrics to metrics.jsonl, wandb and TensorBoard, and writes the report at the end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.report import ReportedRun, write_page
from nemo_rl_lite.tracking.run_folder import REPORT, RunFolder
from nemo_rl_lite.tracking.tensorboard_run import tensorboard_run
from nemo_rl_lite.tracking.wandb_run import wandb_run
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import warn

Log = Callable[[int, dict[str, float]], None]


def _write_report_or_warn(config: RunConfig, folder: RunFolder) -> None:
    try:
        write_page([ReportedRun(folder.path.name, folder, config)], folder.path / REPORT)
    except InputError as error:
        warn(str(error))


@contextmanager
def tracking(
    config: RunConfig, folder: RunFolder, record: dict[str, Any], after_step: int, last_step: int
) -> Iterator[Log]:
    """Opens the trackers, sends them a resumed run's earlier steps, and yields `log(step, metrics)`.

    The report is written on exit, also when the run fails or is stopped.
    """
    folder.begin(record, after_step)
    with ExitStack() as stack:
        stack.callback(_write_report_or_warn, config, folder)
        dashboards = []
        if config.logger.wandb_enabled:
            dashboards.append(stack.enter_context(wandb_run(config, folder, record, last_step)))
        if config.logger.tensorboard_enabled:
            dashboards.append(stack.enter_context(tensorboard_run(folder.path / "tensorboard")))
        for step, metrics in folder.history().items():
            for dashboard in dashboards:
                dashboard(step, metrics)

        def log(step: int, metrics: dict[str, float]) -> None:
            folder.log(step, metrics)
            for dashboard in dashboards:
                dashboard(step, metrics)

        yield log
