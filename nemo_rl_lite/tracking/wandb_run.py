"""Logs to wandb without ever prompting, offline where nobody is logged in. No failure of it stops training."""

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
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say, visible

FINISH_SECONDS = 120  # for the last upload; what is left stays on the disk
SAMPLES_KEY = "samples"
TABLE_PERIOD = 10  # steps; wandb stores each table as an artifact


def _stop_service(wandb: Any) -> None:
    with suppress(Exception):  # it may be dead already
        wandb.teardown()


def _start(wandb: Any, config: LoggerConfig, folder: Path, settings: dict[str, Any], run_id: str) -> Any:
    def init(mode: str) -> Any:
        names = {"project": config.wandb.project, "name": redacted(config.wandb.name or folder.name)}
        names["id"] = os.environ.get("WANDB_RUN_ID") or run_id
        has_secret = redacted(sys.argv) != sys.argv  # wandb's metadata holds the command line
        own = wandb.Settings(console="off", finish_timeout=FINISH_SECONDS, x_disable_meta=has_secret)
        resuming = {"resume": "allow", "allow_val_change": True} if mode == "online" else {}
        return wandb.init(**names, **resuming, mode=mode, dir=folder, config=settings, settings=own)

    mode = config.wandb.mode or wandb.setup().settings.mode  # which holds WANDB_MODE and `wandb offline`
    if mode in ("offline", "dryrun"):
        reason = "as asked"
    elif mode == "disabled":
        say("wandb: disabled, as asked")
        return init(mode)
    else:
        try:
            if wandb.login(prompt=False, verify=False):
                run = init("online")
                say(f"wandb: {run.url}")
                return run
            reason = "since nobody is logged in"
        except Exception as error:  # its clients raise their own kinds
            reason = f"since going online failed ({summarize(error)})"
            _stop_service(wandb)  # or it would keep the run's id in use
    run = init("offline")
    say(f"wandb: offline, {reason}; to upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
    return run


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        import wandb
    except ImportError:
        raise InputError("wandb is not installed; install it, or set logger.wandb_enabled=false") from None
    return wandb


def check_wandb(config: LoggerConfig) -> None:
    """Refuses, before any weights load, what would stop wandb from starting."""
    if config.wandb_enabled:
        wandb = import_wandb()
        try:
            wandb.Settings(project=config.wandb.project)
        except (wandb.Error, ValueError) as error:
            raise InputError(f"logger.wandb.project: {summarize(error)}") from None


def _table(wandb: Any, samples: Iterable[dict[str, Any]]) -> Any:
    """Its cells are plain strings, which wandb shows as they are."""
    table = wandb.Table(["step", "prompt", "completion", "reward", "rewards", "truncated", "row"])
    for sample in samples:
        prompt = "\n".join(f"{message['role']}: {message.get('content', '')}" for message in sample["prompt"])
        scores = sample["reward"], json.dumps(sample["rewards"]), sample["truncated"]
        table.add_data(sample["step"], visible(prompt), visible(sample["completion"]), *scores, visible(sample["row"]))
    return table


@contextmanager
def wandb_run(
    config: RunConfig, folder: RunFolder, record: dict[str, Any], last_step: int
) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields `log(step, metrics)`, which passes over the steps that wandb's run has already."""
    wandb, run, is_well, exit_code, alerted = import_wandb(), None, True, 1, set[str]()

    @contextmanager
    def surviving() -> Iterator[None]:
        nonlocal is_well
        try:
            yield
        except Exception as error:
            if is_well:
                say(f"Warning: wandb failed, and gets no more; metrics.jsonl has every step: {summarize(error)}")
            is_well = False

    def log(step: int, metrics: dict[str, float]) -> None:
        if not (run and is_well and step >= first_step):
            return
        with surviving():
            samples = [sample for sample in folder.recent_samples if sample["step"] <= step]
            is_due = samples and (step in (1, last_step) or not step % TABLE_PERIOD)
            run.log(metrics | ({SAMPLES_KEY: _table(wandb, samples)} if is_due else {}), step=step, commit=True)
            for level, title, text in findings(config, {step: metrics}):
                if level != "ok" and title not in alerted:
                    alerted.add(title)
                    run.alert(title, text, level="ERROR" if level == "error" else "WARN")

    with surviving():
        run = _start(wandb, config.logger, folder.path, record["settings"], record["id"])
        first_step = run.step  # online, the one after its last; an offline file starts empty
    try:  # not `with run`, which prints a traceback for every exception
        yield log
        exit_code = 0
    finally:
        if run:
            with surviving():
                if is_well:
                    run.summary["numerics"] = verdict(findings(config, folder.history()))[1]
                run.finish(exit_code)
        if not is_well:
            _stop_service(wandb)  # so that the next run starts another
