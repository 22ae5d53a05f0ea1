"""Writes a model's folder: at the end of a run, or later from any checkpoint that it kept."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from nemo_rl_lite.checkpoint.store import STATE, Checkpoint, CheckpointStore, check_format, open_checkpoint
from nemo_rl_lite.config.schema import CheckpointingConfig, RunConfig
from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.model.first_adapter import with_adapters_settings
from nemo_rl_lite.model.pretrained import model_fingerprint, quiet_transformers
from nemo_rl_lite.model.saved_model import export_checkpoint
from nemo_rl_lite.model.stopping import list_terminators
from nemo_rl_lite.runner.prepare import load_encoder
from nemo_rl_lite.runner.revisions import pinned
from nemo_rl_lite.runner.stored import stored_config
from nemo_rl_lite.tracking.best import best_step, describe_step
from nemo_rl_lite.tracking.model_card import write_model_card
from nemo_rl_lite.tracking.run_folder import RECORD, RunFolder
from nemo_rl_lite.tracking.stored_settings import usable_settings
from nemo_rl_lite.utils.errors import InputError, RunError, summarize
from nemo_rl_lite.utils.files import atomic_folder
from nemo_rl_lite.utils.terminal import say


def write_beside_weights(folder: Path, encoder: ChatEncoder, record: dict[str, Any], step: int) -> None:
    """Adds the stop tokens, the tokenizer and the card."""
    list_terminators(folder, encoder.terminator_ids)
    encoder.tokenizer.save_pretrained(folder)
    write_model_card(folder, record, step)


def _store_of(folder: RunFolder, record: dict[str, Any]) -> CheckpointStore:
    inside = folder.path / "checkpoints"
    named = record["settings"]["checkpointing"]["checkpoint_dir"]
    is_elsewhere = named and not inside.is_dir()
    path = Path(record.get("folders", {}).get("checkpoint_dir", named)) if is_elsewhere else inside
    return CheckpointStore(path.expanduser(), CheckpointingConfig())


def _best_kept(config: RunConfig, folder: RunFolder, kept: list[int]) -> int:
    history = folder.history()
    best = best_step(config, history, kept)
    if best is None:
        steps = ", ".join(map(str, kept))
        raise InputError(f"--step best: no kept checkpoint has {config.ranking.metric_name}; choose one of {steps}")
    say(f"Best checkpoint: {describe_step(config, history, best)}")
    of_all = best_step(config, history)
    if of_all is not None and config.ranking.cost(history[of_all]) < config.ranking.cost(history[best]):
        say(f"  the run was better at {describe_step(config, history, of_all)}, which has no checkpoint")
    return best


def _find_checkpoint(run: Path, step: int | str | None) -> Checkpoint:
    """Opens a step of a run, by default its latest, or the checkpoint that `run` is itself."""
    if (run / STATE).exists() and step is None:
        return open_checkpoint(run)
    folder = RunFolder(run)
    record = folder.record()
    if not record:
        raise InputError(
            f"{run} is no run's output_dir: " + (f"it has no {RECORD}" if run.is_dir() else "no such folder")
        )
    check_format(record, run)
    store = _store_of(folder, record)
    kept = store.steps()
    if not kept:
        raise InputError(f"{store.folder} has no checkpoint; a finished run's weights are in {run / 'model'}")
    if step == "best":
        step = _best_kept(stored_config(record, run / RECORD), folder, kept)
    if step is not None and step not in kept:
        raise InputError(f"--step {step}: the run has checkpoints only of the steps {', '.join(map(str, kept))}")
    return store.open(int(step or kept[-1]))


def export_run(run: Path, output: Path, step: int | str | None, dtype: str | None) -> None:
    output = output.expanduser().absolute()
    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists, and is never overwritten; name another folder")
    quiet_transformers()
    checkpoint = _find_checkpoint(run.expanduser(), step)
    record = checkpoint.state["run"]
    config = stored_config(record | {"settings": usable_settings(record)}, checkpoint.path)
    config = pinned(config, record.get("revisions", {}))
    name = config.policy.model_name
    if model_fingerprint(name) != record["identity"]["model"]:
        raise InputError(f"{name} is gone or has changed, and an export needs the model that the run began with")
    policy = with_adapters_settings(config.policy)
    encoder = load_encoder(config).encoder
    _, (reply,) = encoder.encode([probes.user()], [probes.reply()])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_folder(output) as partial:
            as_torch = getattr(torch, dtype) if dtype else None
            for note in export_checkpoint(policy, checkpoint.tensor_files, as_torch, reply[-1:], partial):
                say(note)
            write_beside_weights(partial, encoder, record, checkpoint.step)
    except (OSError, SafetensorError) as error:
        raise RunError(f"the model cannot be written in {output}: {summarize(error)}") from None
    say(f"Model of step {checkpoint.step}: {output}")
