"""Measures a worker's step: each phase's time, the arithmetic that it needed, and on request a profiler's trace."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import _ExperimentalConfig, profile, record_function

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.linear import emulates_bf16, matmul
from nemo_rl_lite.utils.errors import RunError, summarize

GPU_MATRIX_SIZE = 8192


def _now(device: torch.device) -> Any:
    """On a GPU an event, since reading the clock there would mean waiting for it."""
    if device.type != "cuda":
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 4) -> float:
    """FLOP/s of the best of a few large matrix products, through the code that a linear layer uses."""
    size = GPU_MATRIX_SIZE if device.type == "cuda" else 768
    dtype = torch.float32 if emulates_bf16(device, dtype) else dtype
    matrix = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(0))
    marks = [_now(device)]
    for _ in range(repeats):
        (matmul if dtype == torch.float32 else torch.mm)(matrix, matrix)
        marks.append(_now(device))
    return 2 * size**3 / min(map(_seconds, marks, marks[1:]))


class Meter:
    def __init__(self, lm: LogprobModel, device: torch.device) -> None:
        self._device = device
        # A GPU is measured against its tensor cores, or a float32 run that leaves them idle would look busy.
        self.rate = matmul_rate(device, torch.float16 if device.type == "cuda" else lm.compute)
        settings, layers = lm.model.config.get_text_config().to_dict(), find_layers(lm)
        sizes = {name: value for name, value in settings.items() if isinstance(value, int)}  # some differ by layer
        active = sizes.get("num_experts_per_tok")
        matrices = [weight for layer in layers for weight in layer.parameters() if weight.dim() > 1]
        share = {w: active / len(w) if w.dim() == 3 and active else 1 for w in matrices}  # of experts
        head = lm.model.get_output_embeddings().weight
        # Forward, and with a backward pass, which takes one more product for the input and one for a trained weight.
        self._per_row = [
            sum(2 * w.numel() * share[w] * (1 + b * (1 + w.requires_grad)) for w in matrices) for b in (0, 1)
        ]
        self._per_target = [2 * head.numel() * (1 + b * (1 + head.requires_grad)) for b in (0, 1)]
        width = sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0) or head.shape[1]
        self._per_key = [4 * width * len(layers) * (1 + 2 * b) for b in (0, 1)]
        self._ranks = lm.dims.model_parallel.size() if lm.dims else 1
        self.begin(trace=None)

    def begin(self, trace: Path | None) -> None:
        self._marks: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._flops, self._trace = 0.0, trace
        if trace:
            self._profiler = profile(experimental_config=_ExperimentalConfig(profile_all_threads=True))
            self._profiler.start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = _now(self._device)
        with record_function(name):
            yield
        self._marks[name].append((start, _now(self._device)))

    def count(self, pack: Pack, backward: bool) -> None:
        """The products that the model calls for. What is computed again to save memory is not counted."""
        contexts = Contexts(pack.segments, self._device)
        keys = sum(n * (before + (n + 1) / 2) for n, before in zip(contexts.lengths, contexts.positions, strict=True))
        work = (len(pack.input_ids), self._per_row), (len(pack.targets), self._per_target), (keys, self._per_key)
        self._flops += 0 if pack.is_filler else sum(count * cost[backward] for count, cost in work) / self._ranks

    def end(self) -> tuple[dict[str, float], float, float]:
        """Each phase's seconds, the operations, and how many this worker could do in a second."""
        if self._trace:
            self._profiler.stop()
            try:
                self._trace.parent.mkdir(exist_ok=True)
                self._profiler.export_chrome_trace(str(self._trace))
            except OSError as error:
                raise RunError(f"the trace cannot be written to {self._trace}: {summarize(error)}") from None
        phases = {name: sum(_seconds(*span) for span in spans) for name, spans in self._marks.items()}
        return phases, self._flops, self.rate
