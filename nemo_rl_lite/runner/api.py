"""Runs or evaluates whichever algorithm a config is for. The command line and the Python API both come here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl_lite.algorithms.base import in_section
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.runner.loop import train
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.runner.process_state import restoring_process_state
from nemo_rl_lite.utils.environment import LOG_LEVELS, environment


@dataclass(frozen=True)
class Result:
    output_dir: Path
    history: dict[int, dict[str, float]]
    """Each step's metrics. Step 0 is the validation before training."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last value of each."""
        return {name: value for step in self.history.values() for name, value in step.items()}

    @property
    def model_dir(self) -> Path:
        return self.output_dir / "model"


@contextmanager
def _borrowing_process(config: RunConfig) -> Iterator[None]:
    with restoring_process_state(), environment(LOG_LEVELS if config.logger.verbose else {}):
        yield


def run(config: RunConfig) -> Result:
    """Trains to the end. It resumes from the latest checkpoint in `output_dir`, if there is one."""
    with _borrowing_process(config):
        prepared = prepare_run(config)
        train(prepared)
    folder = prepared.job.folder
    return Result(folder.path, folder.history())


def evaluate(config: RunConfig) -> dict[str, float]:
    """Returns the metrics of one validation pass of `policy.model_name`. It leaves no run folder."""
    with _borrowing_process(config), prepare_run(config, evaluates=True).start() as algorithm:
        return in_section("validation", algorithm.validate(0, algorithm.job.dataset.validation))
