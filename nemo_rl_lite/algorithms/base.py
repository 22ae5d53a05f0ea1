"""The interface between the training loop and an algorithm. docs/algorithms.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.reference import check_exact_reference, find_other_reference, load_other_reference
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.engines import EngineSpec
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import Metrics, Model, Update, load_model
from nemo_rl_lite.config.schema import Reference, RunConfig
from nemo_rl_lite.data.builder import GroupBuilder
from nemo_rl_lite.loss import REFERENCE_LOGPROBS, LossFunction
from nemo_rl_lite.utils.terminal import warn

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics  # by their full names
    tokens: int  # in all the sequences that were trained on
    updates: Sequence[Update]  # none, if there was nothing to train on


def in_section(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}


def count_tokens(groups: Sequence[Group]) -> int:
    return sum(sum(group.sequence_lengths) for group in groups)


class Algorithm(ABC, Generic[Config]):
    """Base class: one forward, backward and optimizer step per batch.

    A run calls `create`, loads the data, and calls `prepare`. It calls `start` each time that it has new workers.
    """

    headline_metrics: ClassVar[tuple[str, ...]] = ("loss", "grad_norm")  # shown at each step and validation

    loss_fn: LossFunction
    job: Job
    policy: Model

    def __init__(self, config: Config) -> None:
        """Finds the user's functions, so that a mistake in one is reported before the data is tokenized."""
        self.config = config
        self.engine_spec: EngineSpec | None = None

    @classmethod
    def create(cls, config: Config) -> "Algorithm[Config]":
        return cls(config)

    @classmethod
    @abstractmethod
    def group_builder(cls, config: Config) -> GroupBuilder:
        """Returns what turns examples into groups."""

    def prepare(self, job: Job) -> None:
        """Checks all that needs the data but no worker."""
        self.other_reference = find_other_reference(job)

    def start(self, job: Job, cluster: Cluster) -> None:
        """Loads the run's first weights."""
        self.job = job
        if self.other_reference is None:
            self.policy = self.load_policy(cluster, self.config.reference)
            return
        reference = load_other_reference(job, cluster.workers, self.other_reference)
        self.policy = self.load_policy(cluster, None)
        self.policy.attach(REFERENCE_LOGPROBS, reference)

    def stop(self) -> None:
        """Ends what `start` began beside the workers, even if that failed."""

    def load_policy(self, cluster: Cluster, reference: Reference, batch_invariant: bool = False) -> Model:
        config = self.job.config  # which has the pinned revision
        encoder = self.job.encoder
        sample = self.job.sample
        terminators = () if self.job.evaluates else encoder.terminator_ids
        policy = load_model(
            cluster.workers,
            config.policy,
            reference,
            config.schedule.seed,
            sample,
            terminator_ids=terminators,
            batch_invariant=batch_invariant,
        )
        for token in policy.report.unlearnable_ids:
            warn(
                f"the model was never trained to give {encoder.decode([token])}, which ends a reply, and the head is "
                "frozen, so it may never learn to stop. Train lm_head too (with LoRA, by modules_to_save), or use a "
                "policy.tokenizer.chat_template that ends replies with the model's own EOS"
            )
        return policy

    def look_ahead(self, examples: list[Any]) -> None:
        """Prepares for the step on these examples. It runs in a thread, during the step before."""
        self.policy.plan_ahead(examples)

    def step(self, step: int, examples: list[Any], lr: float) -> StepResult:
        batch = self.policy.forward_backward(examples, self.loss_fn)
        update = self.policy.step(lr)
        return StepResult(in_section("train", batch.metrics | update.metrics), count_tokens(examples), [update])

    def validate(self, step: int, examples: Sequence[Any]) -> Metrics:
        """Returns the validation metrics, without the section's name."""
        return self.policy.evaluate(examples, self.loss_fn)

    def validate_sources(self, step: int) -> Metrics:
        """Returns the headline metrics of each source of a mixture."""
        dataset = self.job.dataset
        metrics: Metrics = {}
        for source, indices in dataset.validation_sources.items():
            own = self.validate(step, [dataset.validation[index] for index in indices])
            metrics |= {f"source/{source}/{name}": own[name] for name in self.headline_metrics if name in own}
        return metrics

    def validation(self, step: int) -> Metrics:
        """Returns all of a validation's metrics, by their full names."""
        return in_section("validation", self.validate(step, self.job.dataset.validation) | self.validate_sources(step))

    def check(self, step: int, result: StepResult) -> None:
        """Judges a step once it is logged, and may stop the run."""
        if step == 1:
            check_exact_reference(self.config, result.metrics)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold beside the policy, in values that JSON can."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """Returns the part of that state which is too large for JSON."""
        return {}

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restores the policy, and what `state` gave."""
        self.policy.restore(checkpoint.tensor_files)
