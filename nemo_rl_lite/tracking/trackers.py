"""Sends each step's metrics to metrics.jsonl, wandb and TensorBoard, and writes the report at the end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.learning import LearningCheck
from nemo_rl_lite.tracking.report import ReportedRun, write_page
from nemo_rl_lite.tracking.run_folder import REPORT, RunFolder
from nemo_rl_lite.tracking.tensorboard_run import tensorboard_run
from nemo_rl_lite.tracking.verdict import Finding
from nemo_rl_lite.tracking.wandb_run import wandb_run
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import warn


class Log:
    """Records each step, and warns as soon as the run shows that it is not learning."""

    def __init__(self, config: RunConfig, folder: RunFolder, last_step: int) -> None:
        self.history = folder.history()
        self.dashboards: list[Callable[[int, dict[str, float]], None]] = []
        self.alerts: list[Callable[[Finding], None]] = []
        self._folder = folder
        self._learning = LearningCheck(config, last_step)

    def replay(self) -> None:
        """Sends the dashboards a resumed run's earlier steps, and the problems that are known already."""
        for step, metrics in self.history.items():
            self._learning.observe(step, metrics)
            for dashboard in self.dashboards:
                dashboard(step, metrics)
        for finding in self._learning.found.values():
            for alert in self.alerts:
                alert(finding)

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        self._folder.log(step, metrics)
        self.history[step] = metrics
        for dashboard in self.dashboards:
            dashboard(step, metrics)
        for finding in self._learning.observe(step, metrics):
            warn(f"{finding.title_clause}. {finding.text}")
            for alert in self.alerts:
                alert(finding)


def _write_report_or_warn(config: RunConfig, folder: RunFolder) -> None:
    try:
        write_page([ReportedRun(folder.path.name, folder, config)], folder.path / REPORT)
    except InputError as error:
        warn(str(error))


@contextmanager
def tracking(config: RunConfig, folder: RunFolder, record: dict[str, Any], after_step: int) -> Iterator[Log]:
    """Opens the trackers, sends them a resumed run's earlier steps, and yields `log(step, metrics)`.

    The report is written on exit, also when the run fails or is stopped.
    """
    folder.begin(record, after_step)
    log = Log(config, folder, record["total_steps"])
    with ExitStack() as stack:
        stack.callback(_write_report_or_warn, config, folder)
        if config.logger.wandb_enabled:
            tracker = stack.enter_context(wandb_run(config, folder, record))
            log.dashboards.append(tracker.log)
            log.alerts.append(tracker.alert)
        if config.logger.tensorboard_enabled:
            log.dashboards.append(stack.enter_context(tensorboard_run(folder.path / "tensorboard")))
        log.replay()
        yield log
