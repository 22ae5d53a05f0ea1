"""One training rank. It holds named models and knows no algorithm: the driver sends it packs and a loss function."""

import functools
import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.checkpoint.tensors import Reader, checksums_of, file_name
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.loss import LossFunction, LossInput, LossOutput, filtered_logprobs
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.export import export_model
from nemo_rl_lite.model.heads import DivergenceHead, Head, HiddenHead, LogprobHead, Output, map_output
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.model.reward_model import Conversation, RewardModel
from nemo_rl_lite.model.routing.load import RoutingSums
from nemo_rl_lite.model.state import BackgroundWrite, restore, snapshot
from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.parallel.dims import COLLECTIVE_TIMEOUT, ParallelDims
from nemo_rl_lite.utils.compat.torch import redistribution_logger
from nemo_rl_lite.utils.errors import RunError, summarize
from nemo_rl_lite.workers.gpu import describe_float32
from nemo_rl_lite.workers.loaded_model import LoadedModel, OptimizerStep
from nemo_rl_lite.workers.loader import Loader, LoadReport, LoadRequest, set_numerics
from nemo_rl_lite.workers.meter import Measurement, Meter
from nemo_rl_lite.workers.teacher import heads_with_teacher


@dataclass(frozen=True)
class BatchRequest:
    loss_fn: LossFunction
    totals: Totals
    backward: bool
    sampling: Sampling = PLAIN
    inputs: Mapping[str, str] = field(default_factory=dict)  # for a key of `Pack.values`, the model that fills it
    keep_as: str | None = None  # a key under which to return the filtered logprobs, beside the inputs
    head: Head[Any] | None = None  # None gives logprobs under `sampling`
    teacher: str | None = None  # the model that a `DivergenceHead` compares with


@dataclass(frozen=True)
class Shares:
    """One rank's part of a batch's results, with an entry for each pack."""

    sums: dict[str, list[float]]
    maxima: dict[str, list[float]]
    token_sums: dict[str, list[float]]
    kept: list[dict[str, Tensor]]  # empty without `keep_as`
    routing: RoutingSums | None  # for all the packs, if the model has experts


class _Tally:
    """Collects each pack's metrics on the device, so that the host waits only once."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Tensor]] = defaultdict(list)
        self.maxima: dict[str, list[Tensor]] = defaultdict(list)
        self.token_sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, output: LossOutput) -> None:
        for name, value in {"loss": output.loss, **output.sums}.items():
            self.sums[name].append(value.detach())
        for name, value in output.maxima.items():
            self.maxima[name].append(value.detach())
        for name, value in output.token_sums.items():
            self.token_sums[name].append(value.detach())


def _as_floats(metrics: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    return {name: torch.stack(values).tolist() for name, values in metrics.items()}


def _on_host(values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.cpu() for key, tensor in values.items()}


class TrainerWorker:
    def connect(self, rank: int, world_size: int, rendezvous: str, device_type: str) -> None:
        self.rank = rank
        self.device = torch.device("cuda:0" if device_type == "cuda" else "cpu")  # Ray shows each actor one GPU
        if device_type == "cuda":
            torch.cuda.set_device(self.device)
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, COLLECTIVE_TIMEOUT, world_size, rank)
        self.models: dict[str, LoadedModel] = {}
        self._reward_models: dict[str, RewardModel] = {}
        self.meter = Meter(self.device)
        self._dims_of = functools.cache(functools.partial(ParallelDims, device_type))
        self._writes: dict[str, BackgroundWrite] = {}

    def disconnect(self) -> None:
        dist.destroy_process_group()

    def load(self, request: LoadRequest) -> LoadReport:
        names = [request.name, request.reference_name] if request.reference else [request.name]
        for name in names:
            if name in self.models:
                raise RunError(f"the workers already hold a model named {name}; unload it, or choose another name")
        config = request.config
        quiet_transformers()
        redistribution_logger().setLevel(logging.ERROR)
        set_numerics(config)
        if config.compile:
            torch.compiler.reset()  # an earlier model's graphs would count towards the limit on recompiling

        sizes = config.dtensor_cfg
        dims = self._dims_of(sizes.context_parallel_size, sizes.tensor_parallel_size, sizes.expert_parallel_size)
        models, report = Loader(request, dims).load()
        self.models.update(models)
        if not request.trainable:
            return report
        report.notes.extend(models[request.name].lm.notes)
        compute = DTYPES[config.precision].compute
        self.meter.measure_rate(compute)
        if self.device.type == "cpu":
            keep_freed_memory()  # only now, so that what loading needed has been given back
        elif compute == torch.float32:
            report.notes.append(describe_float32(self.device, self.meter.rate))
        return report

    def load_reward_model(self, name: str, policy: PolicyConfig) -> None:
        dtype = DTYPES[policy.precision].compute
        self._reward_models[name] = RewardModel(name, self.device, dtype, policy.sequence_packing.train_mb_tokens)

    def score(self, conversations: list[Conversation], name: str) -> list[float | str]:
        """Returns a reward model's score of each conversation, or why it has none."""
        return self._reward_models[name].score(conversations)

    def unload(self, names: list[str]) -> None:
        for name in names:
            del self.models[name]
        gc.collect()

    def _on_device(self, packs: list[Pack]) -> list[Pack]:
        return [pack.to(self.device) for pack in packs]

    def calibrate_fp8(self, packs: list[Pack], name: str, totals: Totals) -> str:
        fp8 = self.models[name].fp8
        assert fp8
        return fp8.calibrate(self._on_device(packs), totals)

    def forward(self, packs: list[Pack], name: str, head: Head[Output], dtype: torch.dtype | None) -> list[Output]:
        """Returns the head's outputs for each pack, in host memory. A `dtype` overrides the model's precision."""
        model = self.models[name]
        with model.computing_in(dtype) if dtype else nullcontext():
            outputs = self._timed_forward(name, self._on_device(packs), head)
        return [map_output(Tensor.cpu, output) for output in outputs]

    def _timed_forward(self, name: str, packs: list[Pack], head: Head[Output]) -> list[Output]:
        model = self.models[name]
        self.meter.flops += sum(model.flops.count(pack, backward=False) for pack in packs)
        with self.meter.phase("forward" if model.trained_by else f"{name}_forward"):
            return model.forward(packs, head)

    def _with_inputs(self, packs: list[Pack], request: BatchRequest) -> list[Pack]:
        """Adds other models' logprobs to the packs' values, at the same temperature but unfiltered."""
        head = LogprobHead(Sampling(request.sampling.temperature))
        for key, name in request.inputs.items():
            # Only the policy's own starting point, which must give the policy's bits, replays its sampler's routes.
            own = packs if self.models[name].is_reference else [replace(pack, routes=None) for pack in packs]
            pairs = zip(packs, self._timed_forward(name, own, head), strict=True)
            packs = [replace(pack, values={**pack.values, key: output.logprobs}) for pack, output in pairs]
        return packs

    def _heads(self, model: LoadedModel, request: BatchRequest) -> Callable[[Pack], Head[Any]]:
        """Returns what gives each pack's head, and runs the teacher if there is one."""
        head = request.head or LogprobHead(request.sampling)
        teacher = request.teacher
        if teacher is None:
            return lambda _: head
        assert isinstance(head, DivergenceHead)

        def hidden_states(pack: Pack) -> Tensor:
            return self._timed_forward(teacher, [pack], HiddenHead())[0].states

        return heads_with_teacher(head, model.lm, self.models[teacher].lm, hidden_states)

    def run_batch(self, packs: list[Pack], name: str, request: BatchRequest) -> Shares:
        """Computes the loss of each pack, and accumulates its gradient if asked."""
        model = self.models[name]
        if request.backward:
            model.allocate_optimizer_state()
        packs = self._with_inputs(self._on_device(packs), request)
        head_for = self._heads(model, request)
        tally = _Tally()
        trained = [pack for pack in packs if request.backward and pack.needs_backward]
        untrained = packs[len(trained) :]  # a plan puts them last
        routers = model.lm.routers
        with routers.counting(request.totals.sequences) if routers else nullcontext() as routing:
            with model.casting_once():
                logprobs = [self._forward_backward(model, pack, head_for(pack), request, tally) for pack in trained]
            # One call casts FP8 weights once for all its packs, but takes one head.
            runs = [[pack] for pack in untrained] if request.teacher else [untrained] * bool(untrained)
            outputs = [output for run in runs for output in self._timed_forward(name, run, head_for(run[0]))]
        for pack, output in zip(untrained, outputs, strict=True):
            logprobs.append(filtered_logprobs(output))
            if not pack.is_filler:
                tally.add(request.loss_fn(LossInput.of(pack, output, request.totals)))

        kept = []
        if request.keep_as:
            for pack, own in zip(packs, logprobs, strict=True):
                inputs = {key: pack.values[key] for key in request.inputs}
                kept.append(_on_host({**inputs, request.keep_as: own}))
        routing = routing.on_host() if routing else None
        return Shares(_as_floats(tally.sums), _as_floats(tally.maxima), _as_floats(tally.token_sums), kept, routing)

    def _forward_backward(
        self, model: LoadedModel, pack: Pack, head: Head[Any], request: BatchRequest, tally: _Tally
    ) -> Tensor:
        """Trains on one micro-batch, and returns its filtered logprobs."""
        with self.meter.phase("forward"):
            scores = model.lm(pack, head)
        self.meter.flops += model.flops.count(pack, backward=True)
        if pack.is_filler:
            # The other ranks wait for this one's share of every reduction.
            loss = torch.stack([field.sum() for field in scores if field.requires_grad]).sum() * 0
        else:
            output = request.loss_fn(LossInput.of(pack, scores, request.totals))
            tally.add(output)
            loss = output.loss
        if model.fp8:
            model.fp8.scaling.is_recording = not pack.is_filler
        with self.meter.phase("backward"):
            loss.backward()
        return filtered_logprobs(scores)

    def step(self, name: str, lr: float) -> OptimizerStep:
        with self.meter.phase("optimizer"):
            return self.models[name].step(lr)

    def begin_measuring(self, trace: Path | None) -> None:
        self.meter.begin(trace and trace.with_name(f"{trace.name}_rank_{self.rank}.json"))

    def end_measuring(self) -> Measurement:
        return self.meter.end()

    def begin_save(self, name: str, folder: Path) -> None:
        model = self.models[name]
        parts = snapshot(model.lm.model, model.optimizer, self.rank)
        if model.fp8:
            parts |= model.fp8.scaling.snapshot()
        self._writes[name] = BackgroundWrite(folder / file_name(self.rank), parts)

    def save_outcome(self, name: str, wait: bool) -> str | OSError | None:
        return self._writes[name].outcome(wait)

    def checksums(self, files: list[Path]) -> list[str | OSError]:
        return checksums_of(files)

    def restore(self, name: str, files: list[Path]) -> list[str]:
        """Restores a model and its optimizer, and returns what to tell the user. Its reference stays as it is."""
        model = self.models[name]
        reader = Reader(files)
        restore(model.lm.model, model.optimizer, reader)
        return [model.fp8.restore(reader)] if model.fp8 else []

    def export(self, name: str, folder: Path) -> list[str]:
        """Saves a model in transformers' format, and returns what to tell the user."""
        model = self.models[name]
        dtype = DTYPES[model.config.precision].layers
        try:
            return export_model(model.lm.model, model.adapters, dtype, folder, writes=self.rank == 0)
        except (OSError, SafetensorError) as error:
            raise RunError(f"the model cannot be written in {folder.parent}: {summarize(error)}") from None
