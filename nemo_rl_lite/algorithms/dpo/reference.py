"""Precomputes the reference's logprobs for the examples that a run will meet, so that it needs no second model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.loss import REFERENCE_LOGPROBS
from nemo_rl_lite.utils.terminal import say, share_done


class _WithReference(Sequence[Group]):
    def __init__(self, examples: Sequence[Group]) -> None:
        self._examples = examples
        self._logprobs: dict[int, list[np.ndarray]] = {}

    def compute(self, model: Model, indices: Sequence[int]) -> None:
        """Computes these examples' logprobs. Given a whole step's, it runs the step's packs, and so gets its bits."""
        indices = [index for index in indices if index not in self._logprobs]
        outputs = model.forward([self._examples[index] for index in indices])
        for index, sides in zip(indices, outputs, strict=True):
            self._logprobs[index] = [side.logprobs.numpy() for side in sides]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        group = self._examples[index]
        return group.with_values(REFERENCE_LOGPROBS, [side.tolist() for side in self._logprobs[index]])


def precompute_reference(job: Job, model: Model, description: str) -> Job:
    """Returns the job with `model`'s logprobs in its examples. An example that comes again reuses its first."""
    say(f"Reference: its logprobs are computed now, by {description}")
    train = _WithReference(job.dataset.train)
    validation = _WithReference(job.dataset.validation)
    steps = min(job.total_steps, job.steps_per_epoch)
    if job.dataset.mixture:  # a later epoch may draw other examples
        steps = job.total_steps
    with share_done("Reference") as show:
        for step in range(1, steps + 1):
            train.compute(model, job.indices(step))
            show(step / steps, f"step {step} of {steps}")
    validation.compute(model, range(len(validation)))
    return replace(job, dataset=replace(job.dataset, train=train, validation=validation))  # type: ignore[arg-type]
