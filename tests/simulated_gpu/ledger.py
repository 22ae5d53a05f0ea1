"""What the device counts: memory, launches and their estimated time, host waits and stream hazards."""

import functools
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.simulated_gpu import native
from tests.simulated_gpu.cost import Cost
from tests.simulated_gpu.streams import Launch, Stream, host_waits_for

# A launch belongs to the first of these that the innermost matching frame's file has in its name.
_PARTS = {
    "ops/logprobs": "head",
    "ops/softmax": "head",
    "ops/grouped_linear": "experts",
    "transforms/experts": "experts",
    "fp8": "fp8",
    "ops/rms_norm": "norm",
    "ops/attention": "attention",
    "model/optimizer": "optimizer",
    "_fully_shard/_fsdp_": "fsdp",
    "modeling_": "model",
    "/loss.py": "loss",
}


def _frames():
    frame = sys._getframe()
    while frame:
        yield frame.f_code
        frame = frame.f_back


@functools.cache
def _part_of(filename):
    return next((part for name, part in _PARTS.items() if name in filename), None)


def _part():
    return next(filter(None, (_part_of(code.co_filename) for code in _frames())), "model")


def _caller():
    """The product's innermost function."""
    ours = (code for code in _frames() if "nemo_rl_lite/" in code.co_filename and code.co_name[0] != "<")
    return next((code.co_name for code in ours), "outside the product")


@dataclass
class Block:
    size: int
    home: Stream  # the caching allocator hands a freed block straight back to the stream that it was allocated on
    earlier_uses: list[Launch]  # of freed blocks that may be this same memory
    write: Launch | None = None
    uses: dict[Stream, Launch] = field(default_factory=dict)  # the last on each stream
    recorded: set[Stream] = field(default_factory=set)  # by record_stream, so the allocator waits for them


class Ledger:
    def __init__(self):
        self.stream = Stream()
        self.used = 0
        self.seconds = 0.0  # what events read
        self.refuses_waits = False
        self._blocks = {}
        self._freed = []  # (block, launch): freed while another stream may still use it
        self.reset()

    def reset(self):
        self.catch_up()
        self.peak = self.used
        self.costs = defaultdict(Cost)  # by part of the product
        self.waits = Counter()  # by the function that waited, and why
        self.hazards = Counter()
        self.traffic = 0  # bytes that this rank's collectives send

    def catch_up(self):
        """Takes in the allocations and frees since the last call, which were on the current stream."""
        for address, size in native.memory_events():
            if size < 0:
                self._free(address)
            else:
                self._allocate(address, size)

    def _allocate(self, address, size):
        self._freed = [(block, use) for block, use in self._freed if not block.home.is_after(use)]
        earlier = [use for block, use in self._freed if block.home is self.stream and size <= block.size]
        self._blocks[address] = Block(size, self.stream, earlier)
        self.used += size
        self.peak = max(self.peak, self.used)

    def _free(self, address):
        block = self._blocks.pop(address)
        self.used -= block.size
        self._freed += [(block, use) for stream, use in block.uses.items() if stream not in block.recorded]

    def block_of(self, tensor):
        self.catch_up()
        return self._blocks.get(tensor.untyped_storage().data_ptr()) if tensor.is_cuda else None

    def launch(self, kernel, read, written, cost):
        launch = self.stream.launch(kernel)
        for tensors, writes in ((read, False), (written, True)):
            for block in filter(None, map(self.block_of, tensors)):
                self._use(block, launch, writes)
        self.costs[_part()] += cost
        self.seconds += cost.seconds

    def _use(self, block, launch, writes):
        conflicts = list(block.uses.values()) if writes else [block.write]
        for other in filter(None, conflicts):
            if not launch.stream.is_after(other):
                self.hazards[f"{launch.kernel} races with {other.kernel} on another stream"] += 1
        for other in block.earlier_uses:
            if not launch.stream.is_after(other):
                self.hazards[f"{launch.kernel} may overwrite freed memory that {other.kernel} still uses"] += 1
        block.earlier_uses = []
        block.uses[launch.stream] = launch
        if writes:
            block.write = launch

    def wait(self, reason, clock=None):
        """The host waits for the current stream, or for a point on another."""
        self.waits[f"{_caller()}: {reason}"] += 1
        host_waits_for(self.stream.clock if clock is None else clock)
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")


LEDGER = Ledger()
