"""Saves checkpoints while training goes on. One that cannot be written is reported, and costs no earlier one."""

import shutil
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.model import Policy
from nemo_rl_lite.runner.resume import ResumePoint
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say


class Saver:
    def __init__(self, job: Job, policy: Policy, beginning: ResumePoint) -> None:
        self._job, self._policy, self._record = job, policy, beginning.record
        self._config, self._store = job.config.checkpointing, job.checkpoints
        self._writing: tuple[Path, dict[str, Any]] | None = None
        self.saved_step = beginning.step

    def is_due(self, step: int) -> bool:
        return self._config.enabled and (step % self._config.save_period == 0 or step == self._job.total_steps)

    def check_metric(self, metrics: dict[str, float]) -> None:
        """Finds a misspelt name at the first step that should have it, and not at the first save."""
        name = self._config.metric_name or ""
        known = [key for key in metrics if key.startswith("validation/") == name.startswith("validation/")]
        updated = name.startswith("validation/") or "train/loss" in metrics  # a step with no update has fewer
        if self._config.enabled and name and known and updated and name not in known:
            raise InputError(f"checkpointing.metric_name: {name} is not one of {', '.join(known)}")

    def begin(self, step: int, state: dict[str, Any]) -> None:
        """Returns once the workers have copied their state."""
        self.finish(wait=True)
        try:
            self._job.folder.sync_logs()
            partial = self._store.new_partial(step)
        except OSError as error:
            self._report(step, error)
            return
        self._policy.begin_save(partial)
        self._writing = partial, {"step": step, "run": self._record, **state}

    def finish(self, wait: bool) -> None:
        """Commits the checkpoint that is being written, if every worker is done with it."""
        if not self._writing or None in (outcomes := self._policy.save_outcomes(wait)):
            return
        (partial, state), self._writing = self._writing, None
        try:
            if failure := next((outcome for outcome in outcomes if isinstance(outcome, OSError)), None):
                raise failure
            path = self._store.commit(partial, state, outcomes)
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
        say(f"Warning: the checkpoint of step {step} could not be written: {error}. {latest}")
