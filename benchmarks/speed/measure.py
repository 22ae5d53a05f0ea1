"""Runs a trainer as a subprocess, and measures its step times and peak memory."""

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
STEP_TIME = "timing/train/total_step_time"
NO_TELEMETRY = {"WANDB_MODE": "offline", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, float]]
    peak_gib: float
    first_step_seconds: float  # from the command's start to the end of step 1

    def mean(self, name: str) -> float:
        """Returns a metric's mean without step 1, in which both trainers warm up."""
        return fmean(step[name] for step in self.steps[1:] or self.steps)

    @property
    def seconds(self) -> float:
        """The mean step time."""
        return self.mean(STEP_TIME)


def _resident_bytes(processes: list[psutil.Process]) -> int:
    """Sums the processes' memory. Shared pages, which are mostly the same libraries, count once."""
    private = 0
    shared = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            private += memory.rss - memory.shared
            shared = max(shared, memory.shared)
    return private + shared


def measure(command: list[str], folder: Path, variables: dict[str, str]) -> Measurement:
    """Runs a command that writes metrics.jsonl into `folder`, with `variables` added to its environment."""
    metrics = folder / "metrics.jsonl"
    log = folder.with_name(f"{folder.name}.log")
    folder.parent.mkdir(parents=True, exist_ok=True)
    environment = os.environ | NO_TELEMETRY | variables

    peak_bytes = 0
    first_step_seconds = 0.0
    polls = 0
    started = time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            if polls % 10 == 0:  # listing the children costs more than reading their memory
                processes = [process, *process.children(recursive=True)]
            polls += 1
            peak_bytes = max(peak_bytes, _resident_bytes(processes))
            if not first_step_seconds and metrics.exists() and metrics.stat().st_size:
                first_step_seconds = time.perf_counter() - started
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"A run failed:\n{log.read_text()[-3000:]}")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Measurement(steps, peak_bytes / 2**30, first_step_seconds)
