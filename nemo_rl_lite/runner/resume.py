"""Decides where a run begins, from what its folders hold. It refuses to resume another run's work."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.checkpoint.store import FORMAT, Checkpoint, Hasher, check_format
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.data import notes
from nemo_rl_lite.model.first_adapter import ADAPTER_KEY
from nemo_rl_lite.model.pretrained import model_fingerprint
from nemo_rl_lite.runner.changes import changed_settings, edited_code
from nemo_rl_lite.runner.ownership import check_owner, folders_of
from nemo_rl_lite.tracking.best import is_out_of_patience
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say, warn

Record = dict[str, Any]  # says which run this is, in output_dir and in each checkpoint

_NO_EFFECT_ON_TRAINING = ("output_dir", "cluster.", "logger.", "checkpointing.")
_LATER_IDENTITY = ("optimizer", "frozen modules", "first adapter", "modules to save")  # None in earlier records
_DATA_KEYS = ("data.", "policy.tokenizer.", "policy.max_total_sequence_length")


@dataclass(frozen=True)
class ResumePoint:
    record: Record
    checkpoint: Checkpoint | None = None
    is_finished: bool = False

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def _identity(job: Job) -> dict[str, Any]:
    """Returns the settings that must match to resume a checkpoint. Runs store these keys, so they are fixed."""
    config = job.config
    lora = config.policy.dtensor_cfg.lora_cfg
    on_experts = ["and experts"] if lora.target_experts else []
    teacher = config.teacher_settings
    of_teacher = {"teacher": model_fingerprint(teacher.model_name)} if teacher and teacher.model_name else {}
    return {
        "algorithm": config.algorithm,
        "model": model_fingerprint(config.policy.model_name),
        "model revision": config.policy.revision,
        "training data": job.dataset.fingerprint,
        "seed": config.schedule.seed,
        "data.shuffle": config.data.shuffle,
        "rows a step": config.examples_per_step,
        "LoRA": [lora.dim, lora.alpha, lora.target_modules, *on_experts] if lora.enabled else None,
        "optimizer": None if config.policy.optimizer.name == "adamw" else config.policy.optimizer.name,
        "frozen modules": config.policy.frozen_modules or None,
        "first adapter": lora.adapter and model_fingerprint(lora.adapter),
        "modules to save": lora.modules_to_save or None,
        **of_teacher,
    }


def _new_record(job: Job) -> Record:
    """Describes this run. Records of earlier versions lack the keys after "settings"."""
    reference = job.config.reference_settings
    reference_name = reference.reference_model_name if reference else None
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex[:12],
        "identity": _identity(job),
        "settings": redacted(job.provenance.settings | {"output_dir": str(job.folder.path)}),
        "total_steps": job.total_steps,
        "working_dir": str(Path.cwd()),
        "tokens_version": notes.TOKENS_VERSION,
        "folders": folders_of(job),
        "revisions": job.provenance.revisions,
        "code": job.provenance.code,
        "reference": model_fingerprint(reference_name) if reference_name else None,
    }


def _changes(earlier: Record, now: Record) -> dict[str, str]:
    """Describes each setting that differs, unless all that has changed is its default."""
    defaults = SCHEMAS[now["identity"]["algorithm"]]()
    changes = changed_settings(earlier["settings"], now["settings"], defaults.model_dump(mode="json"))
    if "tokens_version" in earlier:
        return changes
    todays = dict(leaves(defaults.model_dump(mode="json")))
    implied = {f"{key} {former} -> {todays[key]}" for key, former in defaults.former_defaults.items()}
    return {key: text for key, text in changes.items() if text not in implied}


def _corrections(job: Job, earlier: Record) -> list[str]:
    """Describes the rows that are tokenized otherwise than by the version which wrote a record."""
    if "tokens_version" in earlier:
        return []
    counts = job.dataset.note_counts
    return [f"{counts[note]} row(s) {note}" for note in notes.CHANGED_SINCE_VERSION_0 if note in counts]


def _check_same_run(job: Job, earlier: Record, now: Record, where: str) -> None:
    # A fingerprint means nothing to the user, so the message names the keys behind it.
    keys_behind = {
        "model": ("policy.model_name",),
        "first adapter": (ADAPTER_KEY,),
        "teacher": ("teacher.model_name",),
        "training data": (*_DATA_KEYS, *job.config.data_keys),
    }
    for name, was in (dict.fromkeys(_LATER_IDENTITY) | earlier["identity"]).items():
        value = now["identity"].get(name)
        if value == was:
            continue
        detail = f"{was} -> {value}"
        if name in keys_behind:
            changed = {key: text for key, text in _changes(earlier, now).items() if key.startswith(keys_behind[name])}
            # Rows that were once accepted may now be refused, and the cure for that must not bar the resume.
            if name == "training data" and _corrections(job, earlier) and changed.keys() <= {"data.on_bad_row"}:
                continue
            detail = ", ".join(changed.values()) or "its content has changed"
        raise InputError(f"{where} holds a run that differs in its {name} ({detail}); name another folder")


def _check_same_reference(job: Job, earlier: Record, now: Record, where: str) -> None:
    """Refuses other weights under the reference's name. To name another reference is a change that the user means."""
    key = f"{job.config.algorithm}.reference_model_name"
    is_replaced = earlier.get("reference") and now["reference"] and earlier["reference"] != now["reference"]
    if is_replaced and key not in _changes(earlier, now):
        raise InputError(
            f"{where} holds a run that differs in its reference (the content of {key} has changed). Put the earlier "
            "weights back, or move the new ones to another folder and name that, to continue with them"
        )


def _check_finished_run(job: Job, earlier: Record, now: Record) -> None:
    folder = job.folder.path
    changed = [text for key, text in _changes(earlier, now).items() if not key.startswith(_NO_EFFECT_ON_TRAINING)]
    if changed:
        raise InputError(
            f"output_dir: {folder} holds a finished run with other settings ({', '.join(changed)}). "
            "Name another folder, or give it more steps and epochs to extend it"
        )
    if earlier["exported_step"] == job.total_steps:
        say(f"The run in {folder} has finished its {job.total_steps} steps; more steps and epochs would extend it")
    else:
        say(f"The run in {folder} stopped early, at step {earlier['exported_step']}; more patience would extend it")
    for text in edited_code(earlier, now).values():
        warn(f"{text} since the run finished; name another output_dir to train with it")


def _check_may_start_over(job: Job, earlier: Record) -> None:
    folder = job.folder.path
    has_saved = "saved_step" in earlier or "exported_step" in earlier
    if has_saved or not earlier["settings"]["checkpointing"]["enabled"]:
        raise InputError(
            f"output_dir: {folder} holds a run, but {job.checkpoints.folder} has no checkpoint of it; "
            "name another folder"
        )
    say(f"Starting the run in {folder} again, since it stopped before its first checkpoint")


def _check_checkpoint(job: Job, checkpoint: Checkpoint, now: Record) -> None:
    saved = checkpoint.state["run"]
    _check_same_run(job, saved, now, str(checkpoint.path))
    _check_same_reference(job, saved, now, str(checkpoint.path))
    check_owner(job, saved)
    if saved["id"] != now["id"] and not checkpoint.path.is_relative_to(job.folder.path):
        raise InputError(
            f"checkpointing.checkpoint_dir: {job.checkpoints.folder} belongs to the run in "
            f"{saved['settings']['output_dir']}; name that as output_dir to resume it, or name another checkpoint_dir"
        )
    steps = job.total_steps
    if checkpoint.step > steps:
        raise InputError(f"{checkpoint.path} is past the end of this run, which has {steps} steps; raise max_num_steps")


def _has_ended(job: Job, exported_step: int | None) -> bool:
    if exported_step is None or exported_step == job.total_steps:
        return exported_step is not None
    history = job.folder.history()
    return exported_step == max(history, default=None) and is_out_of_patience(job.config, history)


def find_resume_point(job: Job) -> ResumePoint:
    """Finds the latest checkpoint. It writes nothing and reads no tensors, which `confirm` does on the workers."""
    folder = job.folder.path
    now = _new_record(job)
    earlier = job.folder.record()
    if earlier:
        check_format(earlier, folder)
        _check_same_run(job, earlier, now, f"output_dir: {folder}")
        _check_same_reference(job, earlier, now, f"output_dir: {folder}")
        now["id"] = earlier["id"]
    if _has_ended(job, earlier.get("exported_step")) and (folder / "model").exists():
        _check_finished_run(job, earlier, now)
        return ResumePoint(now, is_finished=True)

    if earlier:
        check_owner(job, earlier)
    checkpoint = job.checkpoints.latest(hasher=None)
    if checkpoint:
        _check_checkpoint(job, checkpoint, now)
    elif earlier:
        _check_may_start_over(job, earlier)
    return ResumePoint(now, checkpoint)


def _report_changes(job: Job, saved: Record, now: Record) -> dict[str, str]:
    """Tells the user what has changed since a checkpoint, and returns that by key."""
    changes = _changes(saved, now)
    if changes:
        say(f"  changed since: {', '.join(changes.values())}")
    edits = edited_code(saved, now)
    for text in edits.values():
        warn(f"{text} since the checkpoint, so the steps from here on use other code than those before")
    names = {"revisions": "hub revisions", "code": "your functions' source", "reference": "reference weights"}
    unknown = [name for key, name in names.items() if now[key] and key not in saved]
    if unknown:
        say(f"  not compared, since the version that saved it kept no record of them: {', '.join(unknown)}")
    if saved["identity"]["training data"] != now["identity"]["training data"]:
        changes["training data"] = "the training data's tokens have changed"
        listed = "".join(f"\n  {correction}" for correction in _corrections(job, saved))
        warn(
            "the training data's tokens have changed since the checkpoint, as this version corrects how some rows are "
            f"read. The version that saved it kept no hash of the files, so an edit cannot be ruled out:{listed}"
        )
    return changes | edits


def confirm(job: Job, resume_point: ResumePoint, hasher: Hasher) -> ResumePoint:
    """Verifies the checkpoint's tensors, and goes back to an earlier one if they are damaged."""
    if not resume_point.checkpoint:
        return resume_point
    checkpoint = job.checkpoints.latest(hasher)
    if checkpoint is None:
        raise InputError(f"{resume_point.checkpoint.path} was removed while the workers started")
    _check_checkpoint(job, checkpoint, resume_point.record)
    say(f"Resuming from {checkpoint.path}, after step {checkpoint.step} of {job.total_steps}")
    changes = _report_changes(job, checkpoint.state["run"], resume_point.record)
    return ResumePoint(resume_point.record, replace(checkpoint, changes=changes))
