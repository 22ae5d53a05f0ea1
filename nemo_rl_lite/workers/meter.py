"""Measures a worker's step: each phase's time, its FLOPs, its memory, and on request a profiler's trace."""

import functools
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from nemo_rl_lite.ops.linear import matmul, uses_our_matmul
from nemo_rl_lite.utils.compat.torch import all_threads_profiler
from nemo_rl_lite.utils.errors import RunError, summarize

GPU_MATRIX_SIZE = 8192
CPU_MATRIX_SIZE = 768


class Measurement(NamedTuple):
    phase_seconds: dict[str, float]
    flops: float
    peak_flops_per_second: float
    peak_memory_mib: float


def _now(device: torch.device) -> Any:
    """Returns the time. On a GPU it is an event, since reading the clock there would mean waiting."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 4) -> float:
    """Returns the FLOP/s of the best of a few large matmuls, through the code that a linear layer uses."""
    size = GPU_MATRIX_SIZE if device.type == "cuda" else CPU_MATRIX_SIZE
    multiply = matmul if uses_our_matmul(device, dtype) else torch.mm
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, device=device, dtype=dtype, generator=generator)
    marks = [_now(device)]
    for _ in range(repeats):
        multiply(matrix, matrix)
        marks.append(_now(device))
    return 2 * size**3 / min(map(_seconds, marks, marks[1:]))


@functools.cache
def _cpu_rate(dtype: torch.dtype, threads: int) -> float:
    """Measures once for each dtype and thread count, since in bf16 it takes longer than loading a small model."""
    return matmul_rate(torch.device("cpu"), dtype)


def peak_memory_mib(device: torch.device) -> float:
    """Returns the most that this process has allocated on a GPU, or held in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.rate = 0.0  # MFU's denominator, in FLOP/s
        self.begin(trace=None)

    def measure_rate(self, compute: torch.dtype) -> None:
        if self._device.type == "cuda":  # against its tensor cores, or a float32 run that idles them would look busy
            self.rate = matmul_rate(self._device, torch.float16)
        else:
            self.rate = _cpu_rate(compute, torch.get_num_threads())

    def begin(self, trace: Path | None) -> None:
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._trace = trace
        self.flops = 0.0
        if trace:
            self._profiler = all_threads_profiler()
            self._profiler.start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = _now(self._device)
        with record_function(name):
            yield
        self._spans[name].append((start, _now(self._device)))

    def end(self) -> Measurement:
        if self._trace:
            self._write_trace(self._trace)
        phases = {name: sum(_seconds(*span) for span in spans) for name, spans in self._spans.items()}
        return Measurement(phases, self.flops, self.rate, peak_memory_mib(self._device))

    def _write_trace(self, path: Path) -> None:
        self._profiler.stop()
        try:
            path.parent.mkdir(exist_ok=True)
            self._profiler.export_chrome_trace(str(path))
        except OSError as error:
            raise RunError(f"the trace cannot be written to {path}: {summarize(error)}") from None
