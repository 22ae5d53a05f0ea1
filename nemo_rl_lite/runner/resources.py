"""Reports a run's plan, and checks its disk and host memory, before its first step."""

import shutil
from collections import defaultdict
from pathlib import Path

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.model.sizes import ModelSizes
from nemo_rl_lite.runner.plan import Hardware, checkpoint_bytes, disk_parts, make_plan
from nemo_rl_lite.runner.planning import gib
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say, warn

_FOR_LESS_DISK = "lower checkpointing.keep_top_k, or name another output_dir or checkpointing.checkpoint_dir"


def check_disk(job: Job, model: ModelSizes) -> None:
    """Refuses a disk with no room for the model or for one checkpoint, and warns of one that will fill up."""
    parts = disk_parts(job.config, model, job.total_steps)
    demands = [(job.folder.path, "the model", parts["model"], parts["model"])]
    if job.config.checkpointing.enabled:
        saved = sum(file.stat().st_size for file in job.checkpoints.folder.glob("step_*/*"))
        one = checkpoint_bytes(job.config, model)
        demands.append((job.checkpoints.folder, "a checkpoint", one, max(one, parts["checkpoints"] - saved)))

    by_disk: dict[int, list[tuple[Path, float]]] = defaultdict(list)
    for folder, what, least, most in demands:
        usage = shutil.disk_usage(folder)
        if not usage.total:  # as on some mounts of object stores
            say(f"Disk: {folder} does not report its free space, so that is not checked")
            continue
        if usage.free < least:
            raise InputError(f"{folder} has {gib(usage.free)} free, and {what} takes {gib(least)}; make room there")
        by_disk[folder.stat().st_dev].append((folder, most))
    for shares in by_disk.values():
        folder = shares[0][0]
        needed = sum(size for _, size in shares)
        free = shutil.disk_usage(folder).free
        if free < needed:
            warn(f"{folder} has {gib(free)} free, and the run will write {gib(needed)}; {_FOR_LESS_DISK}")


def report_plan(job: Job, model: ModelSizes, policy: Model) -> None:
    gpu_bytes = policy.report.gpu_bytes
    host_bytes = policy.report.host_bytes
    hardware = Hardware(policy.workers.size, policy.workers.per_node, gpu_bytes)
    plan = make_plan(job.config, model, hardware, job.total_steps)
    on_gpu = f"{gib(plan.gpu_peak)} of a GPU's {gib(gpu_bytes)}, " if gpu_bytes else ""
    verdict = "" if plan.fits else ". It may not fit: `nemo-rl-lite plan` says what to change"
    say(f"Plan, estimated: {on_gpu}{gib(plan.host_peak)} of host memory, {gib(plan.disk_peak)} of disk{verdict}")

    held = plan.host_phases["save"] + plan.host_throughout.get("offloaded", 0)
    if held > host_bytes:
        warn(f"saving will take {gib(held)} of host memory, and the first node has {gib(host_bytes)}")
