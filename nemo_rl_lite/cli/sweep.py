"""Gives each run of a sweep a folder of its own, a name that says what differs, and a wandb group."""

import os
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.run_folder import timestamped_folder


def _labels(runs: Sequence[Sequence[str]]) -> list[str]:
    """Names each run by the overrides that not all share, with each key cut to its last part if that is unique."""
    shared = set.intersection(*map(set, runs))
    differing = [[text.lstrip("+").partition("=") for text in run if text not in shared] for run in runs]
    endings = {key: key.rpartition(".")[2] for run in differing for key, _, _ in run}
    short = {key: ending if list(endings.values()).count(ending) == 1 else key for key, ending in endings.items()}
    return [",".join(f"{short[key]}={value}" for key, _, value in run) for run in differing]


def _in_sweep(config: RunConfig, sweep: Path, index: int, label: str) -> RunConfig:
    saving = config.checkpointing
    if saving.checkpoint_dir:
        saving = saving.model_copy(update={"checkpoint_dir": str(Path(saving.checkpoint_dir, str(index)))})
    parent = Path(config.output_dir or sweep)
    wandb = config.logger.wandb
    name = " ".join(filter(None, [wandb.name or os.environ.get("WANDB_NAME"), label])) or None
    group = wandb.group or os.environ.get("WANDB_RUN_GROUP") or parent.absolute().name
    logger = config.logger.model_copy(update={"wandb": wandb.model_copy(update={"name": name, "group": group})})
    return config.model_copy(update={"output_dir": str(parent / str(index)), "checkpointing": saving, "logger": logger})


def as_sweep(configs: Sequence[RunConfig], runs: Sequence[Sequence[str]]) -> list[RunConfig]:
    """`runs` has each config's overrides."""
    sweep = timestamped_folder("sweep")
    labelled = zip(configs, _labels(runs), strict=True)
    return [_in_sweep(config, sweep, index, label) for index, (config, label) in enumerate(labelled)]
