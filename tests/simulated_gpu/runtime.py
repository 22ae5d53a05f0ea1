"""The parts of `torch.cuda` that the product and its tests use."""

import functools
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from nemo_rl_lite.workers import meter
from tests.simulated_gpu import IS_DRY, native, stand_ins, streams
from tests.simulated_gpu.ledger import LEDGER
from tests.simulated_gpu.operators import GPU

NAME, MEMORY = "simulated H100", 80 << 30


class Stream(streams.Stream):
    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        LEDGER.wait("a stream", self.clock)

    def is_capturing(self):
        return False


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        self.clock, self._seconds = dict((stream or LEDGER.stream).clock), LEDGER.seconds

    def wait(self, stream=None):
        (stream or LEDGER.stream).wait_event(self)

    def synchronize(self):
        LEDGER.wait("an event", self.clock)

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


class Graph:
    """Captures the project's own kernels and memsets. Any other launch during a capture is refused."""

    _capturing = None

    def __init__(self, **_):
        self.nodes = []  # (kind, function)

    @classmethod
    def run_or_capture(cls, kind, function):
        if cls._capturing:
            cls._capturing.nodes.append((kind, function))
        else:
            function()

    @contextmanager
    def capturing(self):
        Graph._capturing, before = self, LEDGER.seconds
        try:
            yield
        finally:
            Graph._capturing = None
        assert LEDGER.seconds == before, "one of torch's kernels was launched during a capture"

    def replay(self):
        for _, function in self.nodes:
            function()


@contextmanager
def _on_stream(stream):
    LEDGER.catch_up()
    previous, LEDGER.stream = LEDGER.stream, stream
    try:
        yield
    finally:
        LEDGER.catch_up()
        LEDGER.stream = previous


def _synchronize(*_):
    LEDGER.wait("the device")
    streams.host_waits_for_all()


def _memory(figure, *_):
    LEDGER.catch_up()
    return getattr(LEDGER, figure)


def _reset_peak(*_):
    LEDGER.peak = _memory("used")


def _share(storage):
    """In place of an IPC handle, the bytes themselves."""
    content = torch.empty(0, dtype=torch.uint8, device=GPU).set_(storage).cpu().numpy().tobytes()
    return storage.device.index, content, len(content), 0, None, 0, None, False


def _open_shared(device_index, content, *_):
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).to(f"cuda:{device_index}").untyped_storage()


def _resize(storage, size, on_host=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return on_host(storage, size)
    native.resize_storage(storage, size)
    return storage


def _for_accelerator(*_):
    """Dynamo wants one of torch's own streams, and FSDP one that can wait."""
    return torch.Stream(0, 0, 1) if torch.compiler.is_compiling() else LEDGER.stream


def _constant(value):
    return lambda *_, **__: value


_PROPERTIES = SimpleNamespace(name=NAME, uuid=NAME, major=9, minor=0, multi_processor_count=132, total_memory=MEMORY)
_CONSTANTS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "get_device_name": NAME,
    "get_device_capability": (9, 0),
    "get_device_properties": _PROPERTIES,
    **dict.fromkeys(["set_device", "_lazy_init", "empty_cache", "set_rng_state", "manual_seed", "manual_seed_all"]),
}
_FUNCTIONS = {
    "Stream": Stream,
    "Event": Event,
    "CUDAGraph": Graph,
    "graph": Graph.capturing,
    "stream": _on_stream,
    "current_stream": lambda *_: LEDGER.stream,
    "synchronize": _synchronize,
    "set_sync_debug_mode": lambda mode: setattr(LEDGER, "refuses_waits", bool(mode)),
    "memory_allocated": functools.partial(_memory, "used"),
    "memory_reserved": functools.partial(_memory, "used"),
    "max_memory_allocated": functools.partial(_memory, "peak"),
    "reset_peak_memory_stats": _reset_peak,
    "mem_get_info": lambda *_: (MEMORY - _memory("used"), MEMORY),
    "get_rng_state": lambda *_: torch.get_rng_state(),
}


def install():
    LEDGER.stream = Stream()
    vars(torch.cuda).update({name: _constant(value) for name, value in _CONSTANTS.items()} | _FUNCTIONS)
    torch.backends.cuda.preferred_blas_library = stand_ins.preferred_blas_library
    torch.accelerator.current_stream = _for_accelerator
    torch._dynamo.eval_frame.skip_code(_for_accelerator.__code__)  # as it skips torch's own
    torch.Tensor.record_stream = lambda tensor, stream: LEDGER.block_of(tensor).recorded.add(stream)
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage._share_cuda_ = _share
    torch.UntypedStorage._new_shared_cuda = staticmethod(_open_shared)
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Inductor would write Triton
    if not IS_DRY:
        meter.GPU_MATRIX_SIZE = 256  # the real one would take the host minutes
