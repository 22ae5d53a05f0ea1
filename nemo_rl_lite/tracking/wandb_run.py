"""Logs to wandb without ever prompting: offline where nobody is logged in."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.schema import LoggerConfig
from nemo_rl_lite.errors import InputError, summarize
from nemo_rl_lite.terminal import say


def _start(wandb: Any, config: LoggerConfig, folder: Path, settings: dict[str, Any]) -> Any:
    def init(mode: str) -> Any:
        names = {"project": config.wandb.project, "name": config.wandb.name or folder.name}
        return wandb.init(**names, mode=mode, dir=folder, config=settings, settings=wandb.Settings(console="off"))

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
        except wandb.Error as error:
            reason = f"since going online failed ({summarize(error)})"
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
    """Yields `log(step, metrics)`."""
    if not config.wandb_enabled:
        yield lambda step, metrics: None
        return
    run, exit_code = _start(_import_wandb(), config, folder, settings), 1
    try:  # not `with run`, which prints a traceback for every exception
        yield lambda step, metrics: run.log(metrics, step=step, commit=True)
        exit_code = 0
    finally:
        run.finish(exit_code)
