"""Runs or evaluates whichever algorithm a config is for. The command line and the Python API both come here."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import validate
from nemo_rl_lite.runner import loop
from nemo_rl_lite.runner.callbacks import Callback, check_callbacks
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.runner.process_state import restoring_process_state
from nemo_rl_lite.runner.stored import with_runs_settings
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


def _for_own_data(config: RunConfig) -> RunConfig:
    """Drops the defaults that suit only the built-in data, which `load_config` gives when no data is named."""
    return validate(type(config), config.model_dump(exclude_unset=True))


def run(
    config: RunConfig,
    *,
    train: Collection[Any] | None = None,
    validation: Collection[Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Trains to the end. It resumes from the latest checkpoint in `output_dir`, if there is one.

    `train` and `validation` are each a list of dicts or a `datasets.Dataset`. A callback is `f(step, metrics)`, and may
    return more metrics.
    """
    check_callbacks(callbacks)
    if train is not None:
        config = _for_own_data(config)
    with _borrowing_process(config):
        prepared = prepare_run(config, rows={"train": train, "validation": validation})
        loop.train(prepared, callbacks)
    folder = prepared.job.folder
    return Result(folder.path, folder.history())


def evaluate(config: RunConfig, *, validation: Collection[Any] | None = None) -> dict[str, float]:
    """Returns the metrics of one validation pass of `policy.model_name`. It leaves no run folder.

    If this algorithm trained that model, the keys that `config` does not set are the run's.
    """
    if validation is not None:
        config = _for_own_data(config)
    config = with_runs_settings(config, has_data=validation is not None)
    with _borrowing_process(config), prepare_run(config, True, {"validation": validation}).start() as algorithm:
        return algorithm.validation(0)
