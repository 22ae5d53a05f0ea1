"""What the training loop asks of an algorithm."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.model import Policy
from nemo_rl_lite.loss import LossFunction

Metrics = dict[str, float]


def in_section(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}


def count_tokens(groups: Sequence[Group]) -> int:
    return sum(sum(group.sequence_lengths) for group in groups)


class Algorithm:
    """As it stands, one whose rows are its groups, with one update for each batch."""

    def __init__(self, job: Job, policy: Policy, loss_fn: LossFunction) -> None:
        self.job, self.policy, self.loss_fn = job, policy, loss_fn

    def step(self, step: int, rows: list[Any], lr: float) -> tuple[Metrics, int]:
        """Trains on a step's rows, and returns its metrics and the tokens that it took."""
        metrics = self.policy.run_batch(rows, self.loss_fn, backward=True) | self.policy.step(lr)
        return in_section("train", metrics), count_tokens(rows)

    def validate(self, step: int, rows: Sequence[Any]) -> Metrics:
        """Metrics without the section's name."""
        return self.policy.run_batch(rows, self.loss_fn, backward=False)

    def check(self, step: int, metrics: Metrics) -> None:
        """Sees each step's metrics once they are on record, and may stop the run."""

    def state(self) -> dict[str, Any]:
        """What it carries from one step to the next beside the policy, in values that JSON can hold."""
        return {}

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restores the policy, and what `state` gave."""
        self.policy.restore(checkpoint.tensor_files)


Started = TypeVar("Started", bound=Algorithm)
Start = Callable[[Job, Launch], AbstractContextManager[Started]]  # with new workers, holding the run's first weights
