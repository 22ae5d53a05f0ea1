"""Moves a bucket of weights from the policy to an engine. Nothing else about a refit varies with the hardware.

vLLM 0.31's own NCCL and IPC transfers need GPUs and load only into vLLM, so CPUs and the transformers sampler would
still need this transport. They also do not report which parameter each tensor went into, which is how the checksums
verify a refit of fused parameters.
"""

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
_BROADCAST_KINDS = ("gloo", "nccl")
_DEVICE_ARGUMENT = 6  # the position of the GPU's index among the arguments that rebuild a CUDA tensor


@dataclass(frozen=True)
class Link:
    """Says how a process connects for refits.

    In a broadcast, the policy's first worker is rank 0, and the engines' processes have the ranks after it.
    """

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
    handles: dict[str, Any] = field(default_factory=dict)  # by device, for transports that read the buffer in place


class Transport:
    """Sends or receives the buffers of buckets, at one end of a link."""

    def __init__(self, link: Link, device: torch.device) -> None:
        self.kind = link.kind
        self._device = device
        self._device_name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
        self._sent_buffer: Tensor | None = None
        self._pending_broadcast: dist.Work | None = None
        if link.kind in _BROADCAST_KINDS:
            # A group of its own, since the policy and vLLM each have their own default group.
            store, _, _ = next(dist.rendezvous(link.rendezvous, link.rank, link.size, timeout=TIMEOUT))
            group_class: Any = dist.ProcessGroupGloo if link.kind == "gloo" else dist.ProcessGroupNCCL
            self._group = group_class(store, link.rank, link.size)
            self._broadcast(torch.zeros(1, device=device)).wait()  # NCCL connects on first use, and blocks for it

    def _broadcast(self, buffer: Tensor) -> dist.Work:
        options = dist.BroadcastOptions()
        options.timeout = TIMEOUT
        return self._group.broadcast([buffer], options)

    def send(self, buffer: Tensor) -> dict[str, Any]:
        """Starts sending a buffer, and returns its bucket's handles at once. The buffer is kept until `release`."""
        self._sent_buffer = buffer
        if self.kind == "memory":
            return {self._device_name: buffer}
        if self.kind == "CUDA IPC":
            torch.cuda.synchronize()
            return {self._device_name: reduce_tensor(buffer)}
        self._pending_broadcast = self._broadcast(buffer)
        return {}

    def release(self) -> None:
        """Waits for the last broadcast, if any, and drops the last buffer that was sent."""
        if self._pending_broadcast is not None:
            self._pending_broadcast.wait()
        self._pending_broadcast = None
        self._sent_buffer = None

    def receive(self, bucket: Bucket) -> dict[str, Tensor]:
        """Receives a bucket's buffer, and returns its tensors by name, as views of it."""
        sizes = [math.prod(shape) for shape in bucket.shapes.values()]
        if self.kind == "memory":
            buffer = bucket.handles[self._device_name]
        elif self.kind == "CUDA IPC":
            buffer = self._copy_from_ipc(bucket.handles[self._device_name])
        else:
            buffer = torch.empty(sum(sizes), dtype=bucket.dtype, device=self._device)
            self._broadcast(buffer).wait()
        parts = zip(bucket.shapes.items(), buffer.split(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def _copy_from_ipc(self, handle: tuple[Any, tuple[Any, ...]]) -> Tensor:
        rebuild, senders_arguments = handle
        arguments = list(senders_arguments)
        arguments[_DEVICE_ARGUMENT] = self._device.index  # each process numbers the same GPU differently
        buffer = rebuild(*arguments).clone()  # a copy, since vLLM may keep a tensor past this bucket
        torch.cuda.synchronize()
        return buffer
