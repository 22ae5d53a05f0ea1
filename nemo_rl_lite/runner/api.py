"""Runs or evaluates whichever algorithm a config is for. The command line and the Python API both come here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.base import Start, in_section
from nemo_rl_lite.algorithms.dpo.algorithm import prepare_dpo
from nemo_rl_lite.algorithms.grpo.algorithm import prepare_grpo
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.sft.algorithm import prepare_sft
from nemo_rl_lite.cluster.group import FIRST_LAUNCH, LOG_LEVELS, environment
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.runner.loop import train

_PREPARE: dict[str, Callable[[Any, bool], tuple[Job, Start]]] = {
    "sft": prepare_sft,
    "dpo": prepare_dpo,
    "grpo": prepare_grpo,
}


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


def _logging(config: RunConfig) -> AbstractContextManager[None]:
    return environment(LOG_LEVELS if config.logger.verbose else {})


def run(config: RunConfig) -> Result:
    """Trains to the end, going on from the latest checkpoint in `output_dir` if there is one."""
    with _logging(config):
        job, start = _PREPARE[config.algorithm](config, False)
        train(job, start)
    return Result(job.folder.path, job.folder.history())


def evaluate(config: RunConfig) -> dict[str, float]:
    """The metrics of one validation pass of `policy.model_name`. It leaves no run's folder."""
    with _logging(config):
        job, start = _PREPARE[config.algorithm](config, True)
        with start(job, FIRST_LAUNCH) as algorithm:
            return in_section("validation", algorithm.validate(0, algorithm.job.dataset.validation))
