"""The trainer's end of a refit: it streams a model's weights to the sampler, and takes turns with it on a GPU."""

import torch
from torch import Tensor

from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.export import full_weight, stock_names
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.utils.compat.transformers import as_in_checkpoint
from nemo_rl_lite.workers.trainer import TrainerWorker


class RefitWorker(TrainerWorker):
    def open_link(self, link: Link) -> None:
        sends = self.rank == 0 or link.kind == "CUDA IPC"  # there, each rank serves the engine on its own GPU
        self._transport = Transport(link, self.device) if sends else None

    def plan_refit(self, name: str, dtype: torch.dtype, bucket_bytes: int, checkpoint_names: bool) -> list[int]:
        """Sorts a model's weights into buckets, and returns each bucket's bytes.

        A tensor is never split, since vLLM loads whole ones. A tied one goes once.
        """
        self._source = name
        self._wire_dtype = dtype
        self._checkpoint_names = checkpoint_names
        self._buckets: list[dict[str, Tensor]] = []
        sizes: list[int] = []
        parameters = dict(self.models[name].lm.model.named_parameters())
        for key, parameter in stock_names(parameters).items():
            size = parameter.numel() * dtype.itemsize
            if not sizes or sizes[-1] + size > bucket_bytes:
                self._buckets.append({})
                sizes.append(0)
            self._buckets[-1][key] = parameter
            sizes[-1] += size
        return sizes

    @torch.no_grad()
    def send_bucket(self, index: int) -> Bucket | None:
        """Gathers a bucket on every rank, and sends it from those that hold a link."""
        self.release_bucket()
        model = self.models[self._source]
        dtype = self._wire_dtype
        tensors = {
            name: full_weight(name, parameter, model.adapters, model.lm.compute, dtype)
            for name, parameter in self._buckets[index].items()
        }
        if self._transport is None:
            return None
        if self._checkpoint_names:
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
