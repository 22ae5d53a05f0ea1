"""Decides where a run begins, from what its folders hold. It refuses to go on with another run's work."""

import uuid
from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.checkpoint.store import FORMAT, Checkpoint, Hasher, check_format
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.model.pretrained import model_fingerprint
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say

_NO_EFFECT_ON_TRAINING = ("output_dir", "cluster.", "logger.", "checkpointing.")
_DECIDED_BY = {
    "model": ("policy.model_name",),
    "training data": ("data.", "policy.tokenizer.", "policy.max_total_sequence_length", "sft.scored_turns"),
}


@dataclass(frozen=True)
class ResumePoint:
    record: dict[str, Any]  # which run this is: for output_dir and for each checkpoint
    checkpoint: Checkpoint | None = None
    is_finished: bool = False

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def _identity(job: Job) -> dict[str, Any]:
    """What a checkpoint's weights and its place in the data mean nothing without."""
    config, lora = job.config, job.config.policy.dtensor_cfg.lora_cfg
    return {
        "algorithm": config.algorithm,
        "model": model_fingerprint(config.policy.model_name),
        "training data": job.dataset.fingerprint,
        "seed": config.schedule.seed,
        "data.shuffle": config.data.shuffle,
        "rows a step": config.examples_per_step,
        "LoRA": [lora.dim, lora.alpha, lora.target_modules] if lora.enabled else None,
    }


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    before, after = (dict(leaves(record["settings"])) for record in (earlier, now))
    return {key: f"{key} {before[key]} -> {value}" for key, value in after.items() if before.get(key, value) != value}


def _check_same_run(earlier: dict[str, Any], now: dict[str, Any], where: str) -> None:
    was = earlier["identity"]
    if differing := [name for name, value in was.items() if now["identity"].get(name) != value]:
        name = differing[0]
        detail = f"{was[name]} -> {now['identity'].get(name)}"
        if name in _DECIDED_BY:
            keys = [text for key, text in _changes(earlier, now).items() if key.startswith(_DECIDED_BY[name])]
            detail = ", ".join(keys) or "its content has changed"
        raise InputError(f"{where} holds a run that differs in its {name} ({detail}); name another folder")


def find_resume_point(job: Job) -> ResumePoint:
    """It writes nothing, and reads no tensors: `confirm` does, once there are workers to share that."""
    folder, steps = job.folder.path, job.total_steps
    settings = redacted(job.config.model_dump(mode="json") | {"output_dir": str(folder)})
    now = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "identity": _identity(job), "settings": settings}
    if earlier := job.folder.record():
        check_format(earlier, folder)
        _check_same_run(earlier, now, f"output_dir: {folder}")
        now["id"] = earlier["id"]
    if earlier.get("exported_step") == steps and (folder / "model").exists():
        changed = [text for key, text in _changes(earlier, now).items() if not key.startswith(_NO_EFFECT_ON_TRAINING)]
        if changed:
            raise InputError(
                f"output_dir: {folder} holds a finished run with other settings ({', '.join(changed)}). "
                "Name another folder, or give it more steps and epochs to go on"
            )
        say(f"The run in {folder} has finished its {steps} steps; more steps and epochs would extend it")
        return ResumePoint(now, is_finished=True)

    if not (checkpoint := job.checkpoints.latest(hasher=None)):
        has_got_far = {"saved_step", "exported_step"} & earlier.keys()
        if has_got_far or (earlier and not earlier["settings"]["checkpointing"]["enabled"]):
            raise InputError(
                f"output_dir: {folder} holds a run, but {job.checkpoints.folder} has no checkpoint of it; "
                "name another folder"
            )
        if earlier:
            say(f"Starting the run in {folder} again, since it stopped before its first checkpoint")
        return ResumePoint(now)

    _check_checkpoint(job, checkpoint, now)
    return ResumePoint(now, checkpoint)


def _check_checkpoint(job: Job, checkpoint: Checkpoint, now: dict[str, Any]) -> None:
    folder, steps, saved = job.folder.path, job.total_steps, checkpoint.state["run"]
    _check_same_run(saved, now, str(checkpoint.path))
    if saved["id"] != now["id"] and not checkpoint.path.is_relative_to(folder):
        raise InputError(
            f"checkpointing.checkpoint_dir: {job.checkpoints.folder} belongs to the run in "
            f"{saved['settings']['output_dir']}; name that as output_dir to resume it, or name another checkpoint_dir"
        )
    if checkpoint.step > steps:
        raise InputError(f"{checkpoint.path} is past the end of this run, which has {steps} steps; raise max_num_steps")


def confirm(job: Job, beginning: ResumePoint, hasher: Hasher) -> ResumePoint:
    """Verifies the checkpoint's tensors, and goes back to an earlier one if they are damaged."""
    if not beginning.checkpoint:
        return beginning
    checkpoint = job.checkpoints.latest(hasher)
    if checkpoint is None:
        raise InputError(f"{beginning.checkpoint.path} was removed while the workers started")
    _check_checkpoint(job, checkpoint, beginning.record)
    say(f"Resuming from {checkpoint.path}, after step {checkpoint.step} of {job.total_steps}")
    if changed := list(_changes(checkpoint.state["run"], beginning.record).values()):
        say(f"  changed since: {', '.join(changed)}")
    return ResumePoint(beginning.record, checkpoint)
