"""How a bucket of weights gets from the policy to an engine. Nothing else about a refit varies with the hardware."""

import math
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

Kind = Literal["memory", "gloo", "nccl", "CUDA IPC"]  # IPC serves a shared GPU, on which NCCL allows only one rank
TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class Link:
    """For a broadcast, the policy's first worker is rank 0 and every engine process has a rank after it."""

    kind: Kind
    rendezvous: str = ""
    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class Bucket:
    """Describes tensors that lie end to end in one buffer. Between processes, only this passes through the driver."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype
    checksums: dict[str, int]
    handles: dict[str, Any] = field(default_factory=dict)  # by device, where the buffer is read in place


class Transport:
    def __init__(self, link: Link, device: torch.device) -> None:
        self.kind, self._device = link.kind, device
        self._device_name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
        self._sending: tuple[Tensor, Any] | None = None
        if link.kind in ("gloo", "nccl"):
            # Outside torch's default group, which the policy and vLLM each have their own of.
            store, _, _ = next(dist.rendezvous(link.rendezvous, link.rank, link.size, timeout=TIMEOUT))
            backend: Any = dist.ProcessGroupGloo if link.kind == "gloo" else dist.ProcessGroupNCCL
            self._group = backend(store, link.rank, link.size)
            self._broadcast(torch.zeros(1, device=device)).wait()  # NCCL connects on first use, and blocks for it

    def _broadcast(self, buffer: Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.timeout = TIMEOUT
        return self._group.broadcast([buffer], options)

    def send(self, buffer: Tensor) -> dict[str, Any]:
        """Returns the bucket's handles at once. The buffer is kept until `release`."""
        self._sending = buffer, self._broadcast(buffer) if self.kind in ("gloo", "nccl") else None
        if self.kind == "CUDA IPC":
            torch.cuda.synchronize()
            return {self._device_name: reduce_tensor(buffer)}
        return {self._device_name: buffer} if self.kind == "memory" else {}

    def release(self) -> None:
        if self._sending and self._sending[1]:
            self._sending[1].wait()
        self._sending = None

    def receive(self, bucket: Bucket) -> dict[str, Tensor]:
        sizes = [math.prod(shape) for shape in bucket.shapes.values()]
        if self.kind == "memory":
            buffer = bucket.handles[self._device_name]
        elif self.kind == "CUDA IPC":
            rebuild, arguments = bucket.handles[self._device_name]
            # Argument 6 is the GPU's number, which differs between processes. vLLM may keep a tensor past this bucket.
            buffer = rebuild(*arguments[:6], self._device.index, *arguments[7:]).clone()
            torch.cuda.synchronize()
        else:
            buffer = torch.empty(sum(sizes), dtype=bucket.dtype, device=self._device)
            self._broadcast(buffer).wait()
        parts = zip(bucket.shapes.items(), buffer.split(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}
