"""The driver's handle on the policy: it takes groups and gives metrics, whatever the number of workers."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_rl_lite.batch import Group, Pack, Totals, plan_packs
from nemo_rl_lite.cluster.group import FIRST_LAUNCH, Launch, WorkerGroup, local_workers
from nemo_rl_lite.cluster.ray.session import ray_session
from nemo_rl_lite.config.schema import ClusterConfig, PolicyConfig, Reference
from nemo_rl_lite.loss import LossFunction
from nemo_rl_lite.model.pretrained import absolute_name, load_model_config
from nemo_rl_lite.model.transforms.fp8_scaling import ROLES
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.parallel.dims import check_sizes
from nemo_rl_lite.utils.terminal import say


@contextmanager
def start_workers(config: ClusterConfig, launch: Launch = FIRST_LAUNCH) -> Iterator[WorkerGroup]:
    if config.launcher == "local":
        with local_workers(config) as local_group:
            yield local_group
        return
    with ray_session(config.address) as where:
        from nemo_rl_lite.cluster.ray.actors import ray_workers

        with ray_workers(config, where, launch) as ray_group:
            yield ray_group


class Policy:
    def __init__(
        self, workers: WorkerGroup, config: PolicyConfig, reference: Reference, seed: int, sample: Sequence[Group]
    ) -> None:
        """FP8 measures its first scales on the `sample`."""
        self.workers, self._config, self._packing_seconds = workers, config, 0.0
        check_sizes(config.dtensor_cfg, load_model_config(config.model_name), workers.per_node)
        self._replica_size = config.dtensor_cfg.tensor_parallel_size * config.dtensor_cfg.context_parallel_size
        say("Loading the weights, and checking the patched model against the stock one")
        config = config.model_copy(update={"model_name": absolute_name(config.model_name)})
        report = workers.call("load", config, reference, seed)[0]
        self._shares_prompts = report.shares_prompts
        self.gpu_bytes: int | None = report.gpu_bytes
        self.host_bytes: int = report.host_bytes
        self.precision_metrics = {
            f"precision/{part}/{role}_bits": 8.0 * dtype.itemsize
            for part, roles in report.dtypes.items()
            for role, dtype in roles.items()
        }
        for note in report.notes:
            say(note)
        if config.fp8_cfg.enabled:
            say(self._run("calibrate_fp8", self._plan(sample), Totals.of(sample))[0])

    def _plan(self, groups: Sequence[Group]) -> list[list[Pack]]:
        limits = self._config.sequence_packing.train_mb_tokens, self._config.train_micro_batch_size
        started = time.perf_counter()
        plan = plan_packs(groups, self.workers.size // self._replica_size, *limits, self._shares_prompts)
        self._packing_seconds += time.perf_counter() - started
        return plan

    def _run(self, method: str, plan: list[list[Pack]], *arguments: Any) -> list[Any]:
        """The ranks of a replica get the same packs and give the same result, so there is one for each replica."""
        each = [packs for packs in plan for _ in range(self._replica_size)]
        return self.workers.call(method, *arguments, each=each)[:: self._replica_size]

    def run_batch(
        self,
        groups: Sequence[Group],
        loss_fn: LossFunction,
        *,
        backward: bool,
        sampling: Sampling = PLAIN,
        again: bool = False,
    ) -> dict[str, float]:
        """`again` says that the groups are those of the last call."""
        groups = list(groups)
        arguments = loss_fn, Totals.of(groups), sampling, backward, again
        sums: dict[str, list[float]] = defaultdict(list)
        maxima: dict[str, list[float]] = defaultdict(list)
        for shares in self._run("run_batch", self._plan(groups), *arguments):
            for collected, values in ((sums, shares.sums), (maxima, shares.maxima)):
                for name, per_pack in values.items():
                    collected[name] += per_pack
        return {
            **{name: sum(values) for name, values in sums.items()},
            **{name: float(np.max(values)) for name, values in maxima.items()},  # the built-in max can drop a NaN
            "num_valid_samples": len(groups),
        }

    def logprobs(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """For each group, which must not be separable, those of its scored tokens."""
        plan = self._plan(groups)
        found: dict[int, np.ndarray] = {}
        for pack, logprobs in zip(chain(*plan), chain(*self._run("logprobs", plan)), strict=True):
            ends = np.cumsum([sum(groups[index].scored_lengths) for index in pack.members], dtype=int)
            found.update(zip(pack.members, np.split(logprobs, ends), strict=False))
        return [found[index] for index in range(len(groups))]

    def distances(self, groups: Sequence[Group], sampling: Sampling, sampler_dtype: torch.dtype | None) -> list[float]:
        """The workers' `Distances`, as means over all tokens."""
        sums = self._run("measure_distances", self._plan(groups), sampling, sampler_dtype)
        return (np.sum(sums, axis=0) / Totals.of(groups).tokens).tolist()

    def step(self, lr: float) -> dict[str, float]:
        """Applies the gradient of the batches run since the last step, and returns the update's metrics."""
        metrics = self.workers.call("step", lr)[0]
        if self._config.fp8_cfg.enabled:
            for role, (*lost, count) in zip(ROLES, np.sum(self.workers.call("fp8_counts"), 0).tolist(), strict=True):
                metrics[f"fp8_saturation/{role}"], metrics[f"fp8_underflow/{role}"] = (n / max(count, 1) for n in lost)
        return metrics

    @contextmanager
    def measuring(self, trace: Path | None) -> Iterator[dict[str, float]]:
        """Yields a step's speed metrics, which are filled in at its end. A phase takes its slowest worker's time."""
        metrics: dict[str, float] = {}
        started, self._packing_seconds = time.perf_counter(), 0.0
        self.workers.call("begin_measuring", trace)
        yield metrics
        seconds = time.perf_counter() - started
        phases, flops, rates, peaks = zip(*self.workers.call("end_measuring"), strict=True)
        metrics |= {f"timing/train/{name}": max(own[name] for own in phases) for name in phases[0]}
        metrics |= {
            "timing/train/packing": self._packing_seconds,
            "timing/train/total_step_time": seconds,
            "performance/model_tflops": sum(flops) / seconds / 1e12,
            "performance/utilization": sum(flops) / seconds / sum(rates),
            "performance/peak_memory_mib": max(peaks),
        }

    def begin_save(self, folder: Path) -> None:
        self.workers.call("begin_save", folder)

    def save_outcomes(self, wait: bool) -> list[Any]:
        """For each worker its file's checksum, an OSError, or None while it is still writing."""
        return self.workers.call("save_outcome", wait)

    def checksums(self, files: list[Path]) -> list[str | OSError]:
        """Hashes the files on the workers, side by side."""
        count = self.workers.size
        shares = self.workers.call("checksums", each=[files[rank::count] for rank in range(count)])
        return [shares[index % count][index // count] for index in range(len(files))]

    def restore(self, files: list[Path]) -> None:
        for note in self.workers.call("restore", files)[0]:
            say(note)

    def export(self, folder: Path) -> None:
        self.workers.call("export", folder)
