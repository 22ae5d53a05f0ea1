"""What the driver runs on a cluster's nodes beside the workers. It imports little, so that it starts at once."""

import faulthandler
import hashlib
import importlib.metadata
import os
import platform
import re
import signal
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import ray

_LIBRARIES = ("torch", "transformers", "peft", "vllm")


class Process(NamedTuple):
    pid: int
    node_id: str
    address: str
    stack_file: str


def versions() -> dict[str, str]:
    """Without build tags, since a head node may well have torch for CPUs."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    found = {
        "Python": platform.python_version().rpartition(".")[0],
        "nemo_rl_lite": hashlib.sha256(code).hexdigest()[:8],
    }
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):  # where one is needed, its import says so
            found[name] = importlib.metadata.version(name).partition("+")[0]
    return found


def find_problems(expected: dict[str, str], markers: list[Path]) -> list[str]:
    """The driver has these versions, and has just made these files."""
    problems = [
        f"has {name} {version}, but the driver has {expected[name]}"
        for name, version in versions().items()
        if expected.get(name, version) != version
    ]
    for marker in markers:
        if not os.path.exists(marker):
            problems.append(f"does not see the driver's {marker.parent}, which must be on storage that all nodes share")
        elif not os.access(marker.parent, os.W_OK | os.X_OK):
            problems.append(f"cannot write in {marker.parent}")
    return problems


def new_file() -> str:
    """It lies with Ray's own, since an actor is killed without notice."""
    descriptor, path = tempfile.mkstemp(dir=os.path.dirname(ray.get_runtime_context().worker.node.get_logs_dir_path()))
    os.close(descriptor)
    return path


def enroll(_: object) -> Process:
    """Runs first in every worker."""
    address, stack_file = ray.util.get_node_ip_address(), new_file()
    # gloo would go by the host's name, which often resolves to loopback.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address and entry.family == socket.AF_INET for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    faulthandler.register(signal.SIGUSR1, os.open(stack_file, os.O_WRONLY))  # it answers even with the GIL held
    return Process(os.getpid(), ray.get_runtime_context().get_node_id(), address, stack_file)


def read_stacks(processes: list[Process]) -> list[list[str]]:
    """Each worker's main thread, innermost call first, or nothing for one that is frozen."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(2)
    dumps = (
        Path(process.stack_file).read_text(errors="replace").rpartition("call first):")[2] for process in processes
    )
    return [
        [f"{m[3]} ({m[1]}:{m[2]})" for m in re.finditer(r'File "(.*)", line (\d+) in (.*)', dump)] for dump in dumps
    ]
