"""One rank of the policy. It knows no algorithm: the driver sends it packs and a loss function."""

import functools
import gc
import logging
import math
import os
import resource
import sys
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.checkpoint.tensors import Reader, checksums_of, file_name
from nemo_rl_lite.config.schema import PolicyConfig, Reference
from nemo_rl_lite.loss import LossFunction, LossInput
from nemo_rl_lite.model.dtypes import DTYPES, Dtypes
from nemo_rl_lite.model.export import export_model
from nemo_rl_lite.model.footprint import Footprint
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.model.loading import allocate, check_model_parallel, copy_weights, fill, read_on_first_rank
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.observed_dtypes import Observed, describe, observe_dtypes
from nemo_rl_lite.model.optimizer import CompensatedAdamW, clipping_scale
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.model.sizes import measure_model
from nemo_rl_lite.model.state import BackgroundWrite, restore, snapshot
from nemo_rl_lite.model.transforms.attention import describe_attention
from nemo_rl_lite.model.transforms.fp8 import Fp8
from nemo_rl_lite.model.transforms.lora import Adapters
from nemo_rl_lite.model.transforms.order import TRANSFORMS, Build
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.linear import emulates_bf16
from nemo_rl_lite.ops.logprobs import TokenLogprobs
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.parallel.dims import COLLECTIVE_TIMEOUT, ParallelDims
from nemo_rl_lite.parallel.fsdp import release
from nemo_rl_lite.utils.errors import RunError, summarize
from nemo_rl_lite.workers.gpu import check_flash, describe_float32, describe_recomputing, free_gpu_bytes
from nemo_rl_lite.workers.meter import Meter


@dataclass(frozen=True)
class LoadReport:
    shares_prompts: bool
    dtypes: Observed
    gpu_bytes: int | None  # that were free
    host_bytes: int
    notes: list[str]


@dataclass(frozen=True)
class Shares:
    """One rank's part of a batch's metrics: a value for each pack, to be added up or maximized."""

    sums: dict[str, list[float]]
    maxima: dict[str, list[float]]


def _as_floats(metrics: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    return {name: torch.stack(values).tolist() for name, values in metrics.items()}


class PolicyWorker:
    def connect(self, rank: int, world_size: int, rendezvous: str, device_type: str) -> None:
        # Ray shows each actor one GPU, so it is always number 0.
        self.rank, self.device = rank, torch.device("cuda:0" if device_type == "cuda" else "cpu")
        if device_type == "cuda":
            torch.cuda.set_device(self.device)
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, COLLECTIVE_TIMEOUT, world_size, rank)
        self._layout_of = functools.cache(functools.partial(ParallelDims, device_type))

    def disconnect(self) -> None:
        dist.destroy_process_group()

    def load(self, config: PolicyConfig, reference: Reference, seed: int) -> LoadReport:
        quiet_transformers()
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(
            logging.ERROR
        )  # on gathering over two axes
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.backends.cudnn.allow_tf32 = False
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(config.deterministic)
        if config.compile:
            torch.compiler.reset()  # an earlier run's graphs would count towards the limit on recompiling

        self.config, self.dtypes, self._seed, self._fused = config, DTYPES[config.precision], seed, ""
        self.layout = self._layout_of(config.dtensor_cfg.context_parallel_size, config.dtensor_cfg.tensor_parallel_size)
        self.spec, weights = read_on_first_rank(config, seed)
        self._footprint, self._flash_obstacle = None, None
        if self.device.type == "cuda":
            sizes = measure_model(config, self.spec.config)
            self._footprint = Footprint(sizes, config, reference, dist.get_world_size(), free_gpu_bytes())
            self._flash_obstacle = check_flash(self.spec.config, self.device, self.dtypes.compute)
        self.policy, self.adapters = self._new_scorer(config, self.dtypes, config.dtensor_cfg.cpu_offload)
        fill(self.policy, weights, self.device)
        notes = self.spec.notes + check_model_parallel(self.spec, self.policy, self.layout)
        self.reference, self._has_reference = None, reference is not None
        if self.adapters:
            notes.append(f"LoRA: {self.adapters}" + "; the reference is the model without them" * self._has_reference)
        elif reference:
            compute = self.dtypes.compute  # the policy's layers are cast to this before use, so it needs no more bits
            offloaded = reference == "offloaded" or config.dtensor_cfg.cpu_offload
            self.reference, _ = self._new_scorer(config, Dtypes(compute, compute), offloaded)
            copy_weights(self.policy, self.reference)
        self.optimizer = CompensatedAdamW(self.policy.parameters(), config.optimizer.kwargs)
        self.fp8 = None
        if config.fp8_cfg.enabled:
            keeps_weights = self._footprint is None or self._footprint.keeps_fp8_weights
            self.fp8 = Fp8(self.policy, self.reference, config.fp8_cfg, self.layout, keeps_weights)

        has_experts = any("expert" in name or "moe" in name for name, _ in self.policy.named_parameters())
        branches = {"torch.compile": config.compile, "experts": has_experts, "CUDA": self.device.type == "cuda"}
        self.grad_mode_branch = next((name for name, present in branches.items() if present), None)
        if self.grad_mode_branch and reference:
            notes.append(f"Reference: runs the training graph, since {self.grad_mode_branch} may branch on grad mode")
        observed = observe_dtypes(self.policy, self.optimizer, self.device)
        if self.fp8:
            observed["layers"]["products"] = self.fp8.scaling.input_dtype or observed["layers"]["products"]
        if self._footprint:
            notes.append(f"GPU kernels: compiled for this card{self._fused}")
            notes += describe_recomputing(self._footprint)
        else:
            notes.append(f"CPU kernels: {cpu.describe()}{self._fused}")
        notes.append(f"Attention: {describe_attention(self.policy)}")
        notes.append(f"Precision {config.precision}, as observed:\n{describe(observed)}")
        if emulates_bf16(self.device, self.dtypes.compute):
            notes.append("  this CPU lacks bf16 instructions, so bf16 operands are multiplied in fp32")
        self.meter = Meter(self.policy, self.device)
        if self.device.type == "cuda" and self.dtypes.compute == torch.float32:
            notes.append(describe_float32(self.device, self.meter.rate))
        if self.device.type == "cpu":
            keep_freed_memory()  # only now, so that what loading needed has been given back
        gpu_bytes = self._footprint.gpu_bytes if self._footprint else None
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return LoadReport(self.policy.shares_prompts, observed, gpu_bytes, host_bytes, notes)

    def unload(self) -> None:
        """Makes room for another model."""
        del self.policy, self.reference, self.adapters, self.optimizer, self.fp8
        gc.collect()

    def _new_scorer(
        self, config: PolicyConfig, dtypes: Dtypes, offloaded: bool
    ) -> tuple[LogprobModel, Adapters | None]:
        """Sharded, with weights that are yet to be set."""
        lm = self.spec.empty_model()
        build = Build(lm, self.spec.attention, config, dtypes, self.layout, offloaded, self._seed)
        for transform in TRANSFORMS:
            transform(build)
        adapters = build.adapters
        self._fused = f"; {build.fused}" if build.fused else ""
        allocate(lm, self.device, offloaded)
        lm.flash_obstacle = self._flash_obstacle
        asked = config.dtensor_cfg.recomputed_layers or sys.maxsize
        lm.layers_to_recompute = self._footprint.recomputed_layers if self._footprint else lambda tokens: asked
        return lm, adapters

    def calibrate_fp8(self, packs: list[Pack], totals: Totals) -> str:
        assert self.fp8
        return self.fp8.calibrate([pack.to(self.device) for pack in packs], totals)

    def fp8_counts(self) -> list[list[int]]:
        assert self.fp8
        return self.fp8.scaling.take_counts()

    def _casting_once(self) -> AbstractContextManager[None]:
        return self.fp8.casting_once() if self.fp8 else nullcontext()

    def score(self, lm: LogprobModel, packs: list[Pack], sampling: Sampling) -> list[TokenLogprobs]:
        """The bits of a training forward, with nothing kept for a backward pass."""
        discarding = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        try:
            with torch.set_grad_enabled(self.grad_mode_branch is not None), discarding, self._casting_once():
                return [lm(pack, LogprobHead(sampling)).detach() for pack in packs]
        finally:
            release(lm)

    def logprobs(self, packs: list[Pack]) -> list[np.ndarray]:
        scores = self.score(self.policy, [pack.to(self.device) for pack in packs], PLAIN)
        return [one.logprobs.cpu().numpy() for one in scores]

    def _score_reference(self, packs: list[Pack], temperature: float) -> list[Tensor | None]:
        if not self._has_reference:
            return [pack.values.get("reference_logprobs") for pack in packs]
        for pack in packs:
            self.meter.count(pack, backward=False)
        with (
            self.meter.phase("reference_forward"),
            self.adapters.switched_off() if self.adapters else nullcontext(),
            self.fp8.scaling.as_at_first() if self.fp8 else nullcontext(),
        ):
            return [one.logprobs for one in self.score(self.reference or self.policy, packs, Sampling(temperature))]

    def run_batch(
        self, packs: list[Pack], loss_fn: LossFunction, totals: Totals, sampling: Sampling, backward: bool, again: bool
    ) -> Shares:
        """With `again`, the packs are those of the last call, and what cannot have changed is not computed anew."""
        packs = [pack.to(self.device) for pack in packs]
        for parameter in self.optimizer.parameters if backward else ():
            self.optimizer.state_of(parameter)  # made later, it would lie among the activations and split their memory
        if not again:
            self._first_logprobs: dict[int, Tensor] = {}
            self._reference_logprobs = self._score_reference(packs, sampling.temperature)
        with self._casting_once():
            return self._run_policy(packs, loss_fn, totals, sampling, backward)

    def _run_policy(
        self, packs: list[Pack], loss_fn: LossFunction, totals: Totals, sampling: Sampling, backward: bool
    ) -> Shares:
        sums: dict[str, list[Tensor]] = defaultdict(list)
        maxima: dict[str, list[Tensor]] = defaultdict(list)
        scored = [] if backward else self.score(self.policy, packs, sampling)
        for index, pack in enumerate(packs):
            with self.meter.phase("forward"):
                scores = self.policy(pack, LogprobHead(sampling)) if backward else scored[index]
            self.meter.count(pack, backward)
            if pack.is_filler:
                loss = scores.logprobs.sum() * 0  # the other ranks wait for this one's share of every reduction
            else:
                first = self._first_logprobs.setdefault(index, scores.filtered.detach())
                output = loss_fn(LossInput(pack, scores, self._reference_logprobs[index], first, totals))
                loss = output.loss
                for collected, values in ((sums, {"loss": loss, **output.sums}), (maxima, output.maxima)):
                    for name, value in values.items():
                        collected[name].append(value.detach())
            if self.fp8:
                self.fp8.scaling.is_recording = not pack.is_filler
            if backward:
                with self.meter.phase("backward"):
                    loss.backward()
        return Shares(_as_floats(sums), _as_floats(maxima))

    def step(self, lr: float) -> dict[str, float]:
        """If the gradient is not finite, nothing is changed."""
        with self.meter.phase("optimizer"):
            norm, unchanged = self.optimizer.gradient_norm(), 1.0
            if math.isfinite(norm):
                unchanged = self.optimizer.step(lr, clipping_scale(norm, self.config.max_grad_norm))
        if self.fp8:
            (self.fp8.scaling.update if math.isfinite(norm) else self.fp8.scaling.discard)()
        self.optimizer.zero_grad()
        return {"grad_norm": norm, "unchanged_weight_fraction": unchanged}

    def begin_measuring(self, trace: Path | None) -> None:
        self.meter.begin(trace and trace.with_name(f"{trace.name}_rank_{self.rank}.json"))

    def end_measuring(self) -> tuple[dict[str, float], float, float, float]:
        return *self.meter.end(), self.peak_memory_mib()

    def peak_memory_mib(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def begin_save(self, folder: Path) -> None:
        parts = snapshot(self.policy.model, self.optimizer, self.rank)
        parts |= self.fp8.scaling.snapshot() if self.fp8 else {}
        self._write = BackgroundWrite(folder / file_name(self.rank), parts)

    def save_outcome(self, wait: bool) -> str | OSError | None:
        return self._write.outcome(wait)

    def checksums(self, files: list[Path]) -> list[str | OSError]:
        return checksums_of(files)

    def restore(self, files: list[Path]) -> list[str]:
        """The reference keeps the weights that the run began from. Returns what to tell the user."""
        restore(self.policy.model, self.optimizer, reader := Reader(files))
        return [self.fp8.restore(reader)] if self.fp8 else []

    def export(self, folder: Path) -> None:
        try:
            export_model(self.policy.model, self.adapters, self.dtypes.layers, folder, writes=self.rank == 0)
        except (OSError, SafetensorError) as error:
            raise RunError(f"the model cannot be written in {folder.parent}: {summarize(error)}") from None
