"""Saves checkpoints while training continues. One that cannot be written is reported, and costs no earlier one."""

import shutil
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.checkpoint.store import ALGORITHM_TENSORS
from nemo_rl_lite.checkpoint.tensors import Part
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.model.state import BackgroundWrite
from nemo_rl_lite.runner.resume import ResumePoint
from nemo_rl_lite.tracking.best import best_step
from nemo_rl_lite.tracking.verdict import History
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say, warn


def _as_checksums(outcomes: list[str | OSError | None]) -> list[str]:
    """Returns the workers' checksums, or raises the first one's error."""
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
    return [str(outcome) for outcome in outcomes]


class Saver:
    def __init__(self, job: Job, policy: Model, resume_point: ResumePoint) -> None:
        self._job = job
        self._policy = policy
        self._record = resume_point.record
        self._config = job.config.retention
        self._store = job.checkpoints
        self._writing: tuple[Path, dict[str, Any]] | None = None
        self._has_found_metric = False
        self._began_at = time.monotonic()
        self.saved_step = resume_point.step

    def is_due(self, step: int, history: History) -> bool:
        """Whether to save by the step, by the clock, or since early stopping may come back to this step."""
        config = self._job.config
        minutes = self._config.save_period_minutes
        is_overdue = minutes is not None and time.monotonic() - self._began_at >= 60 * minutes
        may_be_best = config.schedule.early_stopping_patience and self._config.metric_name in history[step]
        is_best = bool(may_be_best) and best_step(config, history, history.keys() - {0}) == step
        return step % self._config.save_period == 0 or is_overdue or is_best

    def check_metric(self, metrics: dict[str, float], has_updated: bool) -> None:
        """Finds a misspelt `metric_name` at the first step that should have it, and not at the first save."""
        name = self._config.metric_name
        is_used = self._config.enabled or self._job.config.schedule.early_stopping_patience
        if not (is_used and name) or self._has_found_metric:
            return
        is_validation = name.startswith("validation/")
        known = [key for key in metrics if key.startswith("validation/") == is_validation]
        self._has_found_metric = name in known
        is_complete = is_validation or has_updated  # a step with no update has fewer metrics
        if known and is_complete and name not in known:
            raise InputError(f"checkpointing.metric_name: {name} is not one of {', '.join(known)}")

    def begin(self, step: int, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Starts a save, and returns once the workers have copied their state."""
        self.finish(wait=True)
        self._began_at = time.monotonic()
        try:
            self._job.folder.sync_logs()
            partial = self._store.new_partial(step)
        except OSError as error:
            self._report(step, error)
            return
        self._policy.begin_save(partial)
        parts = {name: Part(tensor, (0,) * tensor.dim()) for name, tensor in tensors.items()}
        self._own_write = BackgroundWrite(partial / ALGORITHM_TENSORS, parts) if parts else None
        self._writing = partial, {"step": step, "run": self._record, **state}

    def finish(self, wait: bool) -> None:
        """Commits the checkpoint that is being written, if every worker is done with it."""
        if not self._writing:
            return
        outcomes = self._policy.save_outcomes(wait)
        own = [self._own_write.outcome(wait)] if self._own_write else []
        if None in outcomes + own:
            return
        partial, state = self._writing
        self._writing = None
        try:
            path = self._store.commit(partial, state, _as_checksums(outcomes), *_as_checksums(own))
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._report(state["step"], error)
            return
        self.saved_step = state["step"]
        self._store.prune()
        self._job.folder.note(saved_step=self.saved_step)
        say(f"Checkpoint: {path}")

    def _report(self, step: int, error: OSError) -> None:
        latest = f"The latest is still that of step {self.saved_step}" if self.saved_step else "There is none yet"
        warn(f"the checkpoint of step {step} could not be written: {error}. {latest}")
