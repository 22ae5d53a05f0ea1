"""The policy's side of generation: it streams its weights out, and measures what rounding does to its logprobs."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.export import full_weight, stock_names
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.parallel.fsdp import move
from nemo_rl_lite.workers.trainer import PolicyWorker


class Distances(NamedTuple):
    """Absolute differences of logprobs, summed over tokens."""

    sampler_to_trainer: float
    trainer_rounding: float  # to float32 arithmetic on the same weights
    sampler_rounding: float  # likewise, for a forward pass in the sampler's dtype


class SourceWorker(PolicyWorker):
    def open_link(self, link: Link) -> None:
        sends = self.rank == 0 or link.kind == "CUDA IPC"  # there, each rank serves the engine on its own GPU
        self._transport = Transport(link, self.device) if sends else None

    def plan_refit(self, dtype: torch.dtype, bucket_bytes: int, checkpoint_names: bool) -> list[int]:
        """Returns each bucket's bytes. A tensor is never split, since vLLM loads whole ones; a tied one goes once."""
        self._wire_dtype, self._checkpoint_names = dtype, checkpoint_names
        self._buckets: list[dict[str, Tensor]] = []
        sizes: list[int] = []
        for name, parameter in stock_names(dict(self.policy.model.named_parameters())).items():
            size = parameter.numel() * dtype.itemsize
            if not sizes or sizes[-1] + size > bucket_bytes:
                self._buckets.append({})
                sizes.append(0)
            self._buckets[-1][name] = parameter
            sizes[-1] += size
        return sizes

    @torch.no_grad()
    def send_bucket(self, index: int) -> Bucket | None:
        """Every rank takes part in gathering it."""
        self.release_bucket()
        dtype = self._wire_dtype
        tensors = {
            name: full_weight(name, parameter, self.adapters, self.dtypes.compute, dtype)
            for name, parameter in self._buckets[index].items()
        }
        if self._transport is None:
            return None
        if self._checkpoint_names:  # transformers fuses and renames some weights as it loads them
            tensors = revert_weight_conversion(self.policy.model, tensors)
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
        if self.config.dtensor_cfg.cpu_offload:  # all of it lives in host memory anyway
            return
        for lm in filter(None, (self.policy, self.reference)):
            move(lm, device)
        self.optimizer.follow_weights()
        torch.cuda.synchronize()

    def measure_distances(self, packs: list[Pack], sampling: Sampling, sampler_dtype: torch.dtype | None) -> Distances:
        """The packs hold the sampler's logprobs. With no `sampler_dtype`, rounding is not measured."""
        packs = [pack.to(self.device) for pack in packs]
        sampled = [pack.values.get("sampler_logprobs") for pack in packs]
        trained = [scores.filtered for scores in self.score(self.policy, packs, sampling)]
        exact = rounded = trained
        if sampler_dtype and (self.dtypes.compute != torch.float32 or self.fp8):
            exact = rounded = self._score_in(torch.float32, packs, sampling)
        if sampler_dtype and sampler_dtype != torch.float32:
            rounded = self._score_in(sampler_dtype, packs, sampling)

        def distance(first: list, second: list[Tensor]) -> float:
            pairs = zip(first, second, packs, strict=True)
            return sum((a - b).abs().sum().item() for a, b, pack in pairs if not pack.is_filler)

        return Distances(distance(sampled, trained), distance(trained, exact), distance(rounded, exact))

    def _score_in(self, dtype: torch.dtype, packs: list[Pack], sampling: Sampling) -> list[Tensor]:
        with self.policy.computing_in(dtype), self.fp8.switched_off() if self.fp8 else nullcontext():
            return [scores.filtered for scores in self.score(self.policy, packs, sampling)]
