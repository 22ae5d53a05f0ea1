"""Prints how far a refit raises each side's resident memory, by bucket size. It takes run_grpo.py's overrides."""

import ctypes
import re
import sys
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.on_policy import OnPolicyAlgorithm
from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.runner.prepare import prepare_run


def peak_mib(_: object) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak(actor: object) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the refit's
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib(actor)


if __name__ == "__main__":
    for mib in (64, 1024):
        (config,) = load_configs([*sys.argv[1:], f"policy.generation.refit_bucket_mib={mib}"], algorithm="grpo")
        with prepare_run(config).start() as grpo:
            assert isinstance(grpo, OnPolicyAlgorithm)
            sides: dict[str, WorkerGroup[Any]] = {"policy": grpo.sampler._workers, "engine": grpo.sampler._engines}
            before = {name: side.apply(reset_peak)[0] for name, side in sides.items()}
            grpo.sampler.refit(1)
            rises = {name: round(side.apply(peak_mib)[0] - before[name]) for name, side in sides.items()}
            print(f"refit_bucket_mib={mib}: MiB more {rises}", flush=True)
