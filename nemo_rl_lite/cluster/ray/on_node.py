"""Inspects a node and its worker processes for the driver. It imports little, so that its tasks start at once."""

import faulthandler
import gc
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

from nemo_rl_lite.utils.compat import ray as ray_compat

_LIBRARIES = ("torch", "transformers", "peft", "vllm")
_DUMP_SECONDS = 2  # for a worker to write its stack
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')  # as faulthandler writes it


class Process(NamedTuple):
    """Identifies a worker's process, and the file that it dumps its stack to."""

    pid: int
    node_id: str
    address: str
    stack_file: str


def versions() -> dict[str, str]:
    """Returns this node's versions of Python and the main libraries, and a hash of this package's code."""
    package = Path(__file__).parents[2]
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    found = {
        "Python": platform.python_version().rpartition(".")[0],
        "nemo_rl_lite": hashlib.sha256(code).hexdigest()[:8],
    }
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):  # where one is needed, its import says so
            version = importlib.metadata.version(name)
            found[name] = version.partition("+")[0]  # without the build tag: a head node may have torch for CPUs
    return found


def find_problems(expected: dict[str, str], markers: list[Path]) -> list[str]:
    """Lists how this node differs from the driver, which has the `expected` versions and has just made `markers`."""
    problems = []
    for name, version in versions().items():
        if name in expected and version != expected[name]:
            problems.append(f"has {name} {version}, but the driver has {expected[name]}")
    for marker in markers:
        if not os.path.exists(marker):
            problems.append(f"does not see the driver's {marker.parent}, which must be on storage that all nodes share")
        elif not os.access(marker.parent, os.W_OK | os.X_OK):
            problems.append(f"cannot write in {marker.parent}")
    return problems


def new_file() -> str:
    """Creates an empty file and returns its path. It lies among Ray's own, since a killed actor cannot clean up."""
    descriptor, path = tempfile.mkstemp(dir=ray_compat.session_dir())
    os.close(descriptor)
    return path


def new_rendezvous(_: object, single_node: bool) -> str:
    """Returns the address at which a new process group can meet, hosted by this worker."""
    if single_node:  # a file needs no open port
        return f"file://{new_file()}"
    with socket.socket() as listener:
        listener.bind((ray.util.get_node_ip_address(), 0))
        host, port = listener.getsockname()
    return f"tcp://{host}:{port}"


def set_variables(_: object, variables: dict[str, str]) -> None:
    os.environ.update(variables)


def visible_gpus(_: object) -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


def enroll(_: object) -> Process:
    """Sets a worker's gloo interface, and makes SIGUSR1 dump its stack. Every worker runs it before its work."""
    gc.freeze()  # or each full collection would walk the libraries' half a million objects, while other ranks wait
    address = ray.util.get_node_ip_address()
    # gloo would go by the host's name, which often resolves to loopback.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address and entry.family == socket.AF_INET for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    stack_file = new_file()
    descriptor = os.open(stack_file, os.O_WRONLY)
    faulthandler.register(signal.SIGUSR1, descriptor)  # unlike a Python handler, it runs even while the GIL is held
    return Process(os.getpid(), ray.get_runtime_context().get_node_id(), address, stack_file)


def read_stacks(processes: list[Process]) -> list[list[str]]:
    """Returns the stack of each worker's main thread, innermost frame first. A frozen worker's is empty."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(_DUMP_SECONDS)
    return [_main_thread_frames(process.stack_file) for process in processes]


def _main_thread_frames(stack_file: str) -> list[str]:
    dump = Path(stack_file).read_text(errors="replace")
    main_thread = dump.rpartition("call first):")[2]  # faulthandler writes it last
    return [f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main_thread)]
