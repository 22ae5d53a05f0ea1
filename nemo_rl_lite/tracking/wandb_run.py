"""Logs a run to wandb. It never prompts, goes offline if nobody is logged in, and never stops training by failing."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.schema import LoggerConfig, RunConfig
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.tracking.verdict import findings, verdict
from nemo_rl_lite.utils.compat.wandb import metadata_settings
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say, visible, warn

FINISH_SECONDS = 120  # for the last upload; what is left stays on the disk
OFFLINE_MODES = ("offline", "dryrun")
SAMPLES_KEY = "samples"
TABLE_PERIOD = 10  # in steps, since wandb stores each table as an artifact


def import_wandb() -> Any:
    """Imports wandb, with its error reporting and its own messages off unless the user has set them."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        import wandb
    except ImportError:
        raise InputError("wandb is not installed; install it, or set logger.wandb_enabled=false") from None
    return wandb


def check_wandb(config: LoggerConfig) -> None:
    """Refuses, before any weights load, what would stop wandb from starting."""
    if not config.wandb_enabled:
        return
    wandb = import_wandb()
    try:
        wandb.Settings(project=config.wandb.project)
    except (wandb.Error, ValueError) as error:
        raise InputError(f"logger.wandb.project: {summarize(error)}") from None


def _stop_service(wandb: Any) -> None:
    """Stops wandb's background process."""
    with suppress(Exception):  # it may be dead already
        wandb.teardown()


def _start_run(wandb: Any, config: LoggerConfig, folder: Path, settings: dict[str, Any], run_id: str) -> Any:
    """Starts a wandb run in the mode that is asked for, or offline if it cannot go online."""

    def init(mode: str, **options: Any) -> Any:
        has_secret = redacted(sys.argv) != sys.argv
        metadata = metadata_settings(enabled=not has_secret)  # the metadata holds the command line
        return wandb.init(
            project=config.wandb.project,
            name=redacted(config.wandb.name or folder.name),
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            mode=mode,
            dir=folder,
            config=settings,
            settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS, **metadata),
            **options,
        )

    def init_offline(reason: str) -> Any:
        run = init("offline")
        run_dir = shlex.quote(str(Path(run.dir).parent))
        say(f"wandb: offline, {reason}; to upload: wandb sync {run_dir}")
        return run

    mode = config.wandb.mode or wandb.setup().settings.mode  # the latter reflects WANDB_MODE and `wandb offline`
    if mode in OFFLINE_MODES:
        return init_offline("as asked")
    if mode == "disabled":
        say("wandb: disabled, as asked")
        return init(mode)
    try:
        if wandb.login(prompt=False, verify=False):
            run = init("online", resume="allow", allow_val_change=True)
            say(f"wandb: {run.url}")
            return run
        reason = "since nobody is logged in"
    except Exception as error:  # wandb's clients raise their own kinds
        reason = f"since going online failed ({summarize(error)})"
        _stop_service(wandb)  # or it would keep the run's id in use
    return init_offline(reason)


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


class _Tracker:
    """Sends metrics, samples and alerts to one wandb run, until wandb first fails."""

    def __init__(self, config: RunConfig, folder: RunFolder, record: dict[str, Any], last_step: int) -> None:
        self._wandb = import_wandb()
        self._config = config
        self._folder = folder
        self._last_step = last_step
        self._alerted: set[str] = set()
        self._failed = False
        self._run: Any = None
        with self._warn_on_failure():
            self._run = _start_run(self._wandb, config.logger, folder.path, record["settings"], record["id"])
            self._first_step = self._run.step  # online, the one after its last; an offline file starts empty

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                warn(f"wandb failed, so logging to it stops; metrics.jsonl has every step: {summarize(error)}")
            self._failed = True

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self._failed or step < self._first_step:
            return
        with self._warn_on_failure():
            values: dict[str, Any] = dict(metrics)
            samples = [sample for sample in self._folder.recent_samples if sample["step"] <= step]
            is_table_step = step in (1, self._last_step) or step % TABLE_PERIOD == 0
            if samples and is_table_step:
                values[SAMPLES_KEY] = _samples_table(self._wandb, samples)
            self._run.log(values, step=step, commit=True)
            self._alert(step, metrics)

    def _alert(self, step: int, metrics: dict[str, float]) -> None:
        """Sends an alert for each numerical problem, the first time that it appears."""
        for level, title, text in findings(self._config, {step: metrics}):
            if level != "ok" and title not in self._alerted:
                self._alerted.add(title)
                self._run.alert(title, text, level="ERROR" if level == "error" else "WARN")

    def finish(self, exit_code: int) -> None:
        """Adds the verdict on the numerics to the run's summary, and ends the run."""
        if self._run:
            with self._warn_on_failure():
                if not self._failed:
                    self._run.summary["numerics"] = verdict(findings(self._config, self._folder.history()))[1]
                self._run.finish(exit_code)
        if self._failed:
            _stop_service(self._wandb)  # so that the next run starts a new one


@contextmanager
def wandb_run(
    config: RunConfig, folder: RunFolder, record: dict[str, Any], last_step: int
) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields `log(step, metrics)`, which skips the steps that wandb's run already has."""
    tracker = _Tracker(config, folder, record, last_step)
    exit_code = 1
    try:  # not wandb's `with run`, which prints a traceback for every exception
        yield tracker.log
        exit_code = 0
    finally:
        tracker.finish(exit_code)
