"""Keeps a copy of a run out of the original's checkpoints. Both have one id, so the folders tell them apart."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.utils.errors import InputError


def folders_of(job: Job) -> dict[str, str]:
    """Returns where a run really writes, for its record."""
    return {"output_dir": str(job.folder.path.resolve()), "checkpoint_dir": str(job.checkpoints.folder.resolve())}


def _output_dir(record: dict[str, Any]) -> Path:
    return Path(record.get("folders", record["settings"])["output_dir"])


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _saves_in(record: dict[str, Any], folder: Path) -> bool:
    if "folders" in record:
        return _is_same(Path(record["folders"]["checkpoint_dir"]), folder)
    # An earlier version stored the path only as typed. A relative one most likely starts above the output_dir.
    output_dir = _output_dir(record)
    typed = Path(record["settings"]["checkpointing"]["checkpoint_dir"] or output_dir / "checkpoints").expanduser()
    candidates = [parent / typed for parent in output_dir.parents]
    return _is_same(next(filter(Path.is_dir, candidates), folder), folder)


def _is_still_there(record: dict[str, Any], checkpoint_dir: Path) -> bool:
    """Whether the run that wrote a record is still in the folder that it wrote from, with these checkpoints."""
    output_dir = _output_dir(record)
    present = RunFolder(output_dir).record()
    if present.get("id") != record["id"]:
        return False
    return _is_same(_output_dir(present), output_dir) and _saves_in(present, checkpoint_dir)


def check_owner(job: Job, record: dict[str, Any]) -> None:
    """Refuses a checkpoint_dir that belongs to the run that wrote `record`, if that is in another folder.

    A run that has moved has left nothing behind, and so keeps its checkpoints.
    """
    here = job.folder.path
    checkpoint_dir = job.checkpoints.folder
    if checkpoint_dir.resolve().is_relative_to(here.resolve()) or _is_same(_output_dir(record), here):
        return
    if _is_still_there(record, checkpoint_dir):
        raise InputError(
            f"checkpointing.checkpoint_dir: {checkpoint_dir} belongs to the run in {_output_dir(record)}; name that "
            f"as output_dir to resume it. To branch from it, copy the checkpoints into {here / 'checkpoints'} and "
            "set checkpointing.checkpoint_dir=null"
        )
