"""The trainer's end of a refit: it streams a model's weights to the sampler, and takes turns with it on a GPU."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.decoder import dtypes_as_read
from nemo_rl_lite.model.export import full_weight
from nemo_rl_lite.model.transforms.lora import is_adapter, stock_name
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.utils.compat.transformers import as_in_checkpoint
from nemo_rl_lite.workers.trainer import TrainerWorker


@dataclass(frozen=True)
class RefitRequest:
    """Says in what form the engines take a model's weights."""

    model: str
    bucket_bytes: int
    dtype: torch.dtype | None  # None is each weight's in the forward pass, for a `Decoder`
    checkpoint_names: bool  # and shapes, where transformers changes those as it loads a model
    merges_adapters: bool


class BucketSize(NamedTuple):
    nbytes: int
    is_frozen: bool  # it then has to be sent only once


@dataclass
class _PlannedBucket:
    dtype: torch.dtype
    is_frozen: bool
    shards: dict[str, Tensor] = field(default_factory=dict)
    nbytes: int = 0


class RefitWorker(TrainerWorker):
    def open_link(self, link: Link) -> None:
        sends = self.rank == 0 or link.kind == "CUDA IPC"  # there, each rank serves the engine on its own GPU
        self._transport = Transport(link, self.device) if sends else None

    def plan_refit(self, request: RefitRequest) -> list[BucketSize]:
        """Sorts a model's weights into buckets, each of one dtype, and either all frozen or all trained.

        A tensor is never split, since vLLM loads whole ones. A tied one goes once for each dtype that it is read in.
        """
        self._refit = request
        self._buckets: list[_PlannedBucket] = []
        lm = self.models[request.model].lm
        # Only beside adapters does an engine keep its other weights from one refit to the next.
        keeps_base = self.models[request.model].adapters is not None and not request.merges_adapters
        filling: dict[tuple[torch.dtype, bool], _PlannedBucket] = {}
        seen = set()
        for name, read_dtype in dtypes_as_read(lm).items():
            shard = lm.model.get_parameter(name)
            dtype = request.dtype or read_dtype
            if (id(shard), dtype) in seen or (request.merges_adapters and is_adapter(name)):
                continue
            seen.add((id(shard), dtype))
            kind = (dtype, keeps_base and not shard.requires_grad)
            size = shard.numel() * dtype.itemsize
            if kind not in filling or filling[kind].nbytes + size > request.bucket_bytes:
                filling[kind] = _PlannedBucket(*kind)
                self._buckets.append(filling[kind])
            filling[kind].shards[stock_name(name)] = shard
            filling[kind].nbytes += size
        return [BucketSize(bucket.nbytes, bucket.is_frozen) for bucket in self._buckets]

    @torch.no_grad()
    def send_bucket(self, index: int) -> Bucket | None:
        """Gathers a bucket on every rank, and sends it from those that hold a link."""
        self.release_bucket()
        request = self._refit
        model = self.models[request.model]
        planned = self._buckets[index]
        dtype = planned.dtype
        seen_as = model.lm.compute if request.dtype else dtype
        adapters = model.adapters if request.merges_adapters else None
        tensors = {name: full_weight(name, shard, adapters, seen_as, dtype) for name, shard in planned.shards.items()}
        if self._transport is None:
            return None
        if request.checkpoint_names:
            tensors = as_in_checkpoint(model.lm.model, tensors)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        checksums = {name: checksum(tensor, dtype) for name, tensor in tensors.items()}
        buffer = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        return Bucket(shapes, dtype, checksums, self._transport.send(buffer))

    def release_bucket(self) -> None:
        if self._transport:
            self._transport.release()

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def offload(self) -> None:
        """Leaves the GPU to an engine. Refits, saves and exports work from host memory, but no forward pass does."""
        self._move(torch.device("cpu"))
        self.release_cached_memory()

    def onload(self) -> None:
        self._move(self.device)

    def _move(self, device: torch.device) -> None:
        for model in self.models.values():
            model.move(device)
        torch.cuda.synchronize()
