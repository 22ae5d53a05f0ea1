"""Runs a trainer to its end, and watches its memory from outside."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil

POLL_SECONDS = 0.1
QUIET = {"WANDB_MODE": "offline", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, float]]
    peak_gib: float
    first_step_seconds: float  # from the command's start to the end of step 1

    def mean(self, name: str) -> float:
        """Without step 1, in which both trainers warm up."""
        return fmean(step[name] for step in self.steps[1:] or self.steps)

    @property
    def seconds(self) -> float:
        return self.mean("timing/train/total_step_time")


def _resident_bytes(processes: list[psutil.Process]) -> int:
    """Each process's own memory. Shared pages, which are mostly the same libraries, count once."""
    own, shared = 0, 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            own, shared = own + memory.rss - memory.shared, max(shared, memory.shared)
    return own + shared


def measure(command: list[str], folder: Path, variables: dict[str, str]) -> Measurement:
    """The command writes metrics.jsonl into `folder`."""
    metrics, log = folder / "metrics.jsonl", folder.with_name(f"{folder.name}.log")
    folder.parent.mkdir(parents=True, exist_ok=True)
    started, peak, first_step, polls = time.perf_counter(), 0, 0.0, 0
    with log.open("w") as output:
        process = psutil.Popen(command, env=os.environ | QUIET | variables, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            if polls % 10 == 0:  # finding them costs more than reading them
                family = [process, *process.children(recursive=True)]
            peak, polls = max(peak, _resident_bytes(family)), polls + 1
            if not first_step and metrics.exists() and metrics.stat().st_size:
                first_step = time.perf_counter() - started
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"A run failed:\n{log.read_text()[-3000:]}")
    return Measurement([json.loads(line) for line in metrics.read_text().splitlines()], peak / 2**30, first_step)
