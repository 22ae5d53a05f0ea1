"""The driver's handle on a model: it takes groups and gives results, whatever the number of workers."""

import math
import operator
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from nemo_rl_lite.batch import Group, Member, Pack, Totals
from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.cluster.pack_list import PackList
from nemo_rl_lite.config.schema import PolicyConfig, Reference
from nemo_rl_lite.loss import REFERENCE_LOGPROBS, LossFunction
from nemo_rl_lite.model.expert_settings import check_expert_settings
from nemo_rl_lite.model.heads import LOGPROBS, Head, LogprobHead
from nemo_rl_lite.model.pretrained import absolute_name, load_model_config
from nemo_rl_lite.model.routing.load import routing_metrics
from nemo_rl_lite.model.score import refuse_classifier
from nemo_rl_lite.model.transforms.fp8_scaling import ROLES
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.packing import CHUNK_PACKS, Packs, plan_packs
from nemo_rl_lite.parallel.dims import check_sizes
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.workers.loader import LoadReport, LoadRequest
from nemo_rl_lite.workers.refit import RefitWorker
from nemo_rl_lite.workers.trainer import BatchRequest, Shares

Metrics = dict[str, float]
Plan = list[Packs]  # each data-parallel replica's packs
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class BatchResult(NamedTuple):
    metrics: Metrics
    groups: Sequence[Group]  # with `keep_as`, they have gained the logprobs that were computed


@dataclass(frozen=True)
class Update:
    """The result of an optimizer step."""

    grad_norm: float
    metrics: Metrics

    @property
    def was_applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class _PlannedBatch(NamedTuple):
    groups: Sequence[Group]
    without_gradient: Collection[int]
    plan: Plan

    def is_for(self, groups: Sequence[Group], without_gradient: Collection[int]) -> bool:
        are_the_same = len(groups) == len(self.groups) and all(map(operator.is_, groups, self.groups))
        return are_the_same and without_gradient == self.without_gradient


def _joined(shares: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = defaultdict(list)
    for share in shares:
        for name, per_pack in share.items():
            joined[name] += per_pack
    return joined


def _combine(shares: list[Shares], totals: Totals) -> Metrics:
    metrics = {name: sum(values) for name, values in _joined(share.sums for share in shares).items()}
    for name, values in _joined(share.token_sums for share in shares).items():
        metrics[name] = sum(values) / totals.tokens
    for name, values in _joined(share.maxima for share in shares).items():
        metrics[name] = float(np.max(values))  # `max` can drop a NaN
    return metrics


def _pieces(pack: Pack, per_token: torch.Tensor) -> dict[Member, torch.Tensor]:
    """Cuts a pack's tensor into one for each of its sequences."""
    return {} if pack.is_filler else dict(zip(pack.members, pack.split_by_sequence(per_token), strict=True))


def _by_continuation(groups: Sequence[Group], pieces: dict[Member, Result]) -> list[list[Result]]:
    return [
        [pieces[Member(index, continuation)] for continuation in range(len(group.continuations))]
        for index, group in enumerate(groups)
    ]


class Model:
    """A model that the workers hold under a name. `load_model` makes one."""

    def __init__(self, workers: WorkerGroup[RefitWorker], name: str, config: PolicyConfig, report: LoadReport) -> None:
        self.workers = workers
        self.name = name
        self.config = config
        self.report = report
        self.reference: Model | None = None
        self._inputs: dict[str, str] = {}
        self._head: Head[Any] | None = None
        self._teacher: str | None = None
        self._replica_size = config.dtensor_cfg.tensor_parallel_size * config.dtensor_cfg.context_parallel_size
        self._packing_seconds = 0.0
        self._planned: deque[_PlannedBatch] = deque(maxlen=2)  # this step's and the next one's

    def attach(self, key: str, other: "Model") -> None:
        """Makes the workers put `other`'s logprobs in `pack.values[key]` before each loss, unless the groups have them.

        Both models then run the same packs, which is what makes their logprobs equal bitwise for equal weights.
        """
        self._check_packs_alike(other)
        self._inputs[key] = other.name

    def train_with(self, head: Head[Any], teacher: "Model | None" = None) -> None:
        """Makes every loss get this head's outputs, and not plain logprobs. A `teacher` runs the same packs."""
        self._head = head
        if teacher:
            self._check_packs_alike(teacher)
            self._teacher = teacher.name

    def _prepared(self, groups: Sequence[Group]) -> list[Group]:
        return list(map(self._head.prepare, groups)) if self._head else list(groups)

    def _check_packs_alike(self, other: "Model") -> None:
        packs_alike = other._replica_size == self._replica_size
        packs_alike = packs_alike and other.report.shares_prompts == self.report.shares_prompts
        if other.workers is not self.workers or not packs_alike:
            raise InputError(
                f"{other.config.model_name} cannot serve as the {other.name} of {self.config.model_name}: "
                "the two differ in their parallelism, or in whether they can share prompts within a micro-batch"
            )

    def plan_ahead(self, groups: Sequence[Group], without_gradient: Collection[int] = ()) -> None:
        """Makes the packs for a later call on these very groups. It may run in a thread, while the workers are busy."""
        self._planned.append(_PlannedBatch(list(groups), without_gradient, self._new_plan(groups, without_gradient)))

    def _plan(self, groups: Sequence[Group], without_gradient: Collection[int] = ()) -> Plan:
        for planned in self._planned.copy():  # another thread may append
            if planned.is_for(groups, without_gradient):
                return planned.plan
        started = time.perf_counter()
        plan = self._new_plan(groups, without_gradient)
        self._packing_seconds += time.perf_counter() - started
        return plan

    def _new_plan(self, groups: Sequence[Group], without_gradient: Collection[int]) -> Plan:
        return plan_packs(
            groups,
            ranks=self.workers.size // self._replica_size,
            max_tokens=self.config.sequence_packing.train_mb_tokens,
            max_groups=self.config.train_micro_batch_size,
            share_prompts=self.report.shares_prompts,
            without_gradient=without_gradient,
        )

    def _run(
        self,
        method: Callable[Concatenate[RefitWorker, list[Pack], Arguments], Result],
        plan: Plan,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Iterator[tuple[list[Pack], Result]]:
        """Runs the plan a chunk at a time, building the next meanwhile. Yields each replica's packs and its result.

        A replica's ranks all get the same packs, and give the same result.
        """
        chunk = [packs[:CHUNK_PACKS] for packs in plan]
        for start in range(CHUNK_PACKS, len(plan[0]) + CHUNK_PACKS, CHUNK_PACKS):
            each = [PackList(packs) for packs in chunk for _ in range(self._replica_size)]
            wait = self.workers.submit_each(method, each, *args, **kwargs)
            following = [packs[start : start + CHUNK_PACKS] for packs in plan]
            yield from zip(chunk, wait()[:: self._replica_size], strict=True)
            chunk = following

    def calibrate_fp8(self, groups: Sequence[Group]) -> str:
        each = [list(packs) for packs in self._plan(groups) for _ in range(self._replica_size)]
        return self.workers.scatter(RefitWorker.calibrate_fp8, each, self.name, Totals.of(groups))[0]

    def forward(
        self, groups: Sequence[Group], head: Head[Any] = LOGPROBS, dtype: torch.dtype | None = None
    ) -> list[list[Any]]:
        """Returns the head's output for each continuation of each group. A `dtype` overrides the precision."""
        groups = [head.prepare(group) for group in groups]
        if not groups:
            return []
        by_member: dict[Any, Any] = {}
        for packs, outputs in self._run(RefitWorker.forward, self._plan(groups), self.name, head, dtype):
            for pack, output in zip(packs, outputs, strict=True):
                fields = [_pieces(pack, tensor) for tensor in output]
                by_member |= {member: type(output)(*(field[member] for field in fields)) for member in fields[0]}
        return _by_continuation(groups, by_member)

    def evaluate(self, groups: Sequence[Group], loss_fn: LossFunction, sampling: Sampling = PLAIN) -> Metrics:
        """Returns the loss and its metrics, with no backward pass."""
        groups = self._prepared(groups)
        return self._run_batch(groups, self._plan(groups), loss_fn, sampling, backward=False, keep_as=None).metrics

    def with_logprobs(self, groups: Sequence[Group], key: str, sampling: Sampling) -> list[Group]:
        """Returns the groups with this model's filtered logprobs as one more of their values."""
        pairs = zip(groups, self.forward(groups, LogprobHead(sampling)), strict=True)
        return [group.with_values(key, [own.filtered.numpy() for own in outputs]) for group, outputs in pairs]

    def forward_backward(
        self,
        groups: Sequence[Group],
        loss_fn: LossFunction,
        sampling: Sampling = PLAIN,
        keep_as: str | None = None,
        without_gradient: Collection[int] = (),
    ) -> BatchResult:
        """Accumulates the loss's gradient over a global batch.

        With `keep_as`, the returned groups hold this pass's logprobs under that key, and the attached models' too.
        The groups at the indices `without_gradient` count in the loss and its metrics, but get no backward pass.
        """
        groups = self._prepared(groups)
        plan = self._plan(groups, without_gradient)
        return self._run_batch(groups, plan, loss_fn, sampling, backward=True, keep_as=keep_as)

    def _run_batch(
        self,
        groups: list[Group],
        plan: Plan,
        loss_fn: LossFunction,
        sampling: Sampling,
        backward: bool,
        keep_as: str | None,
    ) -> BatchResult:
        inputs = {key: name for key, name in self._inputs.items() if key not in groups[0].values}
        request = BatchRequest(
            loss_fn, Totals.of(groups), backward, sampling, inputs, keep_as, self._head, self._teacher
        )
        shares = []
        kept: dict[str, dict[Member, torch.Tensor]] = defaultdict(dict)
        for packs, share in self._run(RefitWorker.run_batch, plan, self.name, request):
            shares.append(share)
            for pack, values in zip(packs, share.kept, strict=bool(keep_as)):
                for key, tensor in values.items():
                    kept[key] |= _pieces(pack, tensor)
        for key, pieces in kept.items():
            pairs = zip(groups, _by_continuation(groups, pieces), strict=True)
            groups = [group.with_values(key, [piece.numpy() for piece in own]) for group, own in pairs]
        metrics = _combine(shares, request.totals) | {"num_valid_samples": len(groups)}
        routing = [share.routing for share in shares if share.routing]
        if routing:
            metrics |= routing_metrics(routing, self.config.router_aux_loss_coef > 0)
        return BatchResult(metrics, groups)

    def step(self, lr: float) -> Update:
        """Applies the gradient accumulated since the last step."""
        steps = self.workers.call(RefitWorker.step, self.name, lr)
        first = steps[0]
        metrics = {"grad_norm": first.grad_norm, "unchanged_weight_fraction": first.unchanged_fraction}
        if first.fp8_counts:
            counts = np.sum([step.fp8_counts for step in steps], axis=0).tolist()
            for role, (saturated, underflowed, total) in zip(ROLES, counts, strict=True):
                metrics[f"fp8_saturation/{role}"] = saturated / max(total, 1)
                metrics[f"fp8_underflow/{role}"] = underflowed / max(total, 1)
        return Update(first.grad_norm, metrics)

    @property
    def precision_metrics(self) -> Metrics:
        return {
            f"precision/{part}/{role}_bits": 8.0 * dtype.itemsize
            for part, roles in self.report.dtypes.items()
            for role, dtype in roles.items()
        }

    @contextmanager
    def measuring(self, trace: Path | None) -> Iterator[Metrics]:
        """Yields a step's speed metrics, which are filled in at its end. A phase takes its slowest worker's time."""
        metrics: Metrics = {}
        started = time.perf_counter()
        self._packing_seconds = 0.0
        self.workers.call(RefitWorker.begin_measuring, trace)
        yield metrics
        seconds = time.perf_counter() - started
        workers = self.workers.call(RefitWorker.end_measuring)
        for phase in workers[0].phase_seconds:
            metrics[f"timing/train/{phase}"] = max(worker.phase_seconds[phase] for worker in workers)
        flops_per_second = sum(worker.flops for worker in workers) / seconds
        metrics |= {
            "timing/train/packing": self._packing_seconds,
            "timing/train/total_step_time": seconds,
            "performance/model_tflops": flops_per_second / 1e12,
            "performance/utilization": flops_per_second / sum(worker.peak_flops_per_second for worker in workers),
            "performance/peak_memory_mib": max(worker.peak_memory_mib for worker in workers),
        }

    def begin_save(self, folder: Path) -> None:
        self.workers.call(RefitWorker.begin_save, self.name, folder)

    def save_outcomes(self, wait: bool) -> list[str | OSError | None]:
        """Returns for each worker its file's checksum, an error, or None while it is still writing."""
        return self.workers.call(RefitWorker.save_outcome, self.name, wait)

    def checksums(self, files: list[Path]) -> list[str | OSError]:
        """Hashes the files on the workers, in parallel."""
        count = self.workers.size
        shares = self.workers.scatter(RefitWorker.checksums, [files[rank::count] for rank in range(count)])
        return [shares[index % count][index // count] for index in range(len(files))]

    def restore(self, files: list[Path]) -> None:
        for note in self.workers.call(RefitWorker.restore, self.name, files)[0]:
            say(note)

    def export(self, folder: Path) -> None:
        for note in self.workers.call(RefitWorker.export, self.name, folder)[0]:
            say(note)

    def unload(self) -> None:
        """Frees the model and its reference."""
        names = [self.name, self.reference.name] if self.reference else [self.name]
        self.workers.call(RefitWorker.unload, names)


def load_model(
    workers: WorkerGroup[RefitWorker],
    config: PolicyConfig,
    reference: Reference,
    seed: int,
    sample: Sequence[Group],
    name: str = "policy",
    trainable: bool = True,
    terminator_ids: Sequence[int] = (),
    batch_invariant: bool = False,
    scores: Collection[int] | None = None,
) -> Model:
    """Loads a model beside those that the workers hold. FP8 measures its first scales on `sample`.

    A `reference` is a frozen copy of its first weights, attached to it. Load frozen models before the trained one,
    which fits its activations to the GPU memory that is then free. With `scores`, the tokens that end a conversation,
    it is loaded as a reward model.
    """
    model_config = load_model_config(config.model_name, revision=config.revision)
    if scores is None:
        refuse_classifier(model_config, f"the {name}", config.model_name)
    check_sizes(config.dtensor_cfg, model_config, workers.per_node)
    check_expert_settings(config, model_config, workers.size, trainable)
    say("Loading the weights, and checking the patched model against the stock one")
    tokenizer = config.tokenizer
    if tokenizer.name:
        tokenizer = tokenizer.model_copy(update={"name": absolute_name(tokenizer.name)})
    config = config.model_copy(update={"model_name": absolute_name(config.model_name), "tokenizer": tokenizer})
    request = LoadRequest(
        name,
        config,
        seed,
        trainable,
        reference,
        terminator_ids=terminator_ids,
        batch_invariant=batch_invariant,
        scores=scores,
    )
    report = workers.call(RefitWorker.load, request)[0]
    for note in report.notes:
        say(note)
    model = Model(workers, name, config, report)
    if reference:
        model.reference = Model(workers, request.reference_name, config, report)
        model.attach(REFERENCE_LOGPROBS, model.reference)
    if config.fp8_cfg.enabled:
        say(model.calibrate_fp8(sample))
    return model
