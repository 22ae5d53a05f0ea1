"""Logs to wandb without ever prompting, offline where nobody is logged in. No failure of it stops training."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.schema import LoggerConfig
from nemo_rl_lite.errors import InputError, summarize
from nemo_rl_lite.terminal import say

FINISH_SECONDS = 120  # for the last upload; what is left stays on the disk


def _stop_service(wandb: Any) -> None:
    with suppress(Exception):  # it may be dead already
        wandb.teardown()


def _start(wandb: Any, config: LoggerConfig, folder: Path, settings: dict[str, Any], run_id: str) -> Any:
    def init(mode: str) -> Any:
        names = {"project": config.wandb.project, "name": config.wandb.name or folder.name}
        names["id"] = os.environ.get("WANDB_RUN_ID") or run_id
        own = wandb.Settings(console="off", finish_timeout=FINISH_SECONDS)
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


def _import_wandb() -> Any:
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
        wandb = _import_wandb()
        try:
            wandb.Settings(project=config.wandb.project)
        except (wandb.Error, ValueError) as error:
            raise InputError(f"logger.wandb.project: {summarize(error)}") from None


@contextmanager
def wandb_run(
    config: LoggerConfig, folder: Path, settings: dict[str, Any], run_id: str, history: dict[int, dict[str, float]]
) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields `log(step, metrics)`. It first sends those steps of `history` that wandb's run lacks."""
    run, is_well, exit_code = None, config.wandb_enabled, 1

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
        if run and is_well and step >= first_step:
            with surviving():
                run.log(metrics, step=step, commit=True)

    if config.wandb_enabled:
        with surviving():
            run = _start(_import_wandb(), config, folder, settings, run_id)
            first_step = run.step  # online, the one after its last; an offline file starts empty
    try:  # not `with run`, which prints a traceback for every exception
        for step, metrics in history.items():
            log(step, metrics)
        yield log
        exit_code = 0
    finally:
        if run:
            with surviving():
                run.finish(exit_code)
        if config.wandb_enabled and not is_well:
            _stop_service(_import_wandb())  # so that the next run starts another
