"""Logs a run to wandb. A failure never stops training, and once it is over wandb gets the steps that it missed."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.best import best_step
from nemo_rl_lite.tracking.learning import all_findings
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.tracking.verdict import Finding, findings, verdict
from nemo_rl_lite.tracking.wandb_client import import_wandb, server_answers, start_run, stop_service
from nemo_rl_lite.utils.errors import summarize
from nemo_rl_lite.utils.terminal import visible, warn

FIRST_RETRY_SECONDS = 60.0  # it doubles with each retry
LONGEST_RETRY_SECONDS = 1800.0
SAMPLES_KEY = "samples"
TABLE_PERIOD = 10  # in steps, since wandb stores each table as an artifact


def _samples_table(wandb: Any, samples: Iterable[dict[str, Any]]) -> Any:
    """Builds a table of samples. Text goes in as plain strings, which wandb does not render."""
    table = wandb.Table(["step", "prompt", "completion", "reward", "rewards", "truncated", "row"])
    for sample in samples:
        prompt = "\n".join(f"{message['role']}: {message.get('content', '')}" for message in sample["prompt"])
        table.add_data(
            sample["step"],
            visible(prompt),
            visible(sample["completion"]),
            sample["reward"],
            json.dumps(sample["rewards"]),
            sample["truncated"],
            visible(sample["row"]),
        )
    return table


class Tracker:
    """Sends metrics, samples and alerts to one wandb run."""

    def __init__(self, config: RunConfig, folder: RunFolder, record: dict[str, Any]) -> None:
        self._wandb = import_wandb()
        self._config = config
        self._folder = folder
        self._record = record
        self._alerts: dict[str, Finding] = {}
        self._run: Any = None  # None after a failure
        self._is_cut_off = False
        self._has_warned = False
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._tried_at = time.monotonic()
        with self._surviving():
            self._start()

    def _start(self) -> None:
        settings = self._record["settings"]
        started = start_run(self._wandb, self._config.logger, self._folder.path, settings, self._record["id"])
        self._run, self._is_cut_off = started
        self._next_step = self._run.step  # online, the one after its last; an offline file starts empty

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                warn(f"wandb failed, and will be tried again; metrics.jsonl has every step: {summarize(error)}")
            self._has_warned = True
            self._tried_at = time.monotonic()
            if self._run:
                with suppress(Exception):
                    self._run.finish(1)
            self._run = None
            stop_service(self._wandb)  # so that the next try starts a new one

    def _reconnect(self) -> None:
        """Starts the run again if wandb has failed, or its server is back, and sends all that is on record."""
        self._tried_at = time.monotonic()
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        if self._run:
            if not (self._is_cut_off and server_answers(self._wandb)):
                return
            self._run.finish()
        self._start()
        for step, metrics in self._folder.history().items():
            self._send(step, metrics)
        for finding in self._alerts.values():
            self._send_alert(finding)

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        if self._run is None or step < self._next_step:
            return
        values: dict[str, Any] = dict(metrics)
        samples = [sample for sample in self._folder.recent_samples if sample["step"] <= step]
        is_table_step = step in (1, self._record["total_steps"]) or step % TABLE_PERIOD == 0
        if samples and is_table_step:
            values[SAMPLES_KEY] = _samples_table(self._wandb, samples)
        self._run.log(values, step=step, commit=True)
        self._next_step = step + 1

    def _send_alert(self, finding: Finding) -> None:
        if self._run:
            self._run.alert(finding.title, finding.text, level="ERROR" if finding.level == "error" else "WARN")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Sends a step, unless wandb's run already has it, and an alert for each new fault in the numerics."""
        with self._surviving():
            if time.monotonic() - self._tried_at >= self._retry_seconds:
                self._reconnect()
            self._send(step, metrics)
        for finding in findings(self._config, {step: metrics}):
            self.alert(finding)

    def alert(self, finding: Finding) -> None:
        if finding.level == "ok" or finding.title in self._alerts:
            return
        self._alerts[finding.title] = finding
        with self._surviving():
            self._send_alert(finding)

    def _summary(self) -> dict[str, Any]:
        history = self._folder.history()
        summary: dict[str, Any] = {
            "numerics": verdict(findings(self._config, history))[1],
            "verdict": verdict(all_findings(self._config, history, self._record["total_steps"]))[1],
        }
        best = best_step(self._config, history)
        if best is not None:
            name = self._config.ranking.metric_name or ""
            summary |= {"best/step": best, f"best/{name}": history[best][name]}
        return summary

    def finish(self, exit_code: int) -> None:
        """Adds the verdict and the best step to the run's summary, and ends the run."""
        with self._surviving():
            self._reconnect()
            self._run.summary.update(self._summary())
            self._run.finish(exit_code)


@contextmanager
def wandb_run(config: RunConfig, folder: RunFolder, record: dict[str, Any]) -> Iterator[Tracker]:
    tracker = Tracker(config, folder, record)
    exit_code = 1
    try:  # not wandb's `with run`, which prints a traceback for every exception
        yield tracker
        exit_code = 0
    finally:
        tracker.finish(exit_code)
