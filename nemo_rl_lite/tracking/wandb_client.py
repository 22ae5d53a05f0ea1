"""Starts a wandb run. It never prompts, and goes offline if nobody is logged in or the server does not answer."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from nemo_rl_lite.config.schema import LoggerConfig, WandbConfig
from nemo_rl_lite.utils.compat.wandb import metadata_settings
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say

FINISH_SECONDS = 120  # for the last upload; what is left stays on the disk
PROBE_SECONDS = 5
OFFLINE_MODES = ("offline", "dryrun")


class Started(NamedTuple):
    run: Any
    is_cut_off: bool = False  # offline only since going online failed


def import_wandb() -> Any:
    """Imports wandb, with its error reporting and its own messages off unless the user has set them."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        import wandb
    except ImportError:
        raise InputError("wandb is not installed; install it, or set logger.wandb_enabled=false") from None
    return wandb


def _project(config: WandbConfig) -> str:
    is_default = config.project == WandbConfig().project
    return (is_default and os.environ.get("WANDB_PROJECT")) or config.project


def check_wandb(config: LoggerConfig) -> None:
    """Refuses, before any weights load, what would stop wandb from starting."""
    if not config.wandb_enabled:
        return
    wandb = import_wandb()
    try:
        wandb.Settings(project=_project(config.wandb))
    except (wandb.Error, ValueError) as error:
        raise InputError(f"logger.wandb.project: {summarize(error)}") from None


def stop_service(wandb: Any) -> None:
    """Stops wandb's background process."""
    with suppress(Exception):  # it may be dead already
        wandb.teardown()


def server_answers(wandb: Any) -> bool:
    """Asks once and briefly, where wandb's own client would hold up training with its retries."""
    request = Request(f"{wandb.setup().settings.base_url}/graphql", b"{}", {"Content-Type": "application/json"})
    try:
        urlopen(request, timeout=PROBE_SECONDS).close()
    except HTTPError as error:
        return error.code < 500
    except OSError:
        return False
    return True


def start_run(wandb: Any, config: LoggerConfig, folder: Path, settings: dict[str, Any], run_id: str) -> Started:
    """Starts a wandb run in the mode that is asked for, or offline if it cannot go online."""

    def init(mode: str, **options: Any) -> Any:
        has_secret = redacted(sys.argv) != sys.argv
        metadata = metadata_settings(enabled=not has_secret)  # the metadata holds the command line
        return wandb.init(
            project=_project(config.wandb),
            entity=config.wandb.entity,  # for each None, wandb reads its own variable
            group=redacted(config.wandb.group),
            tags=redacted(config.wandb.tags) or None,
            name=redacted(config.wandb.name or os.environ.get("WANDB_NAME") or folder.name),
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            mode=mode,
            dir=os.environ.get("WANDB_DIR") or folder,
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
        return Started(init_offline("as asked"))
    if mode == "disabled":
        say("wandb: disabled, as asked")
        return Started(init(mode))
    try:
        if wandb.login(prompt=False, verify=False):
            run = init("online", resume="allow", allow_val_change=True)
            say(f"wandb: {run.url}")
            return Started(run)
    except Exception as error:  # wandb's clients raise their own kinds
        stop_service(wandb)  # or it would keep the run's id in use
        return Started(init_offline(f"since going online failed ({summarize(error)})"), is_cut_off=True)
    return Started(init_offline("since nobody is logged in"))
