"""DPO with no second model in memory: before any update, the workers score the rows that the run will meet."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Policy
from nemo_rl_lite.config.schema import DPOSection
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.tracking.model_card import parent_of
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say, share_done


class _WithReference(Sequence[Group]):
    def __init__(self, rows: Sequence[Group]) -> None:
        self._rows = rows
        self._logprobs: dict[int, np.ndarray] = {}

    def score(self, policy: Policy, indices: Sequence[int]) -> None:
        """Given a whole step's rows, it runs the packs that the step will, and so gets the same bits."""
        if not all(index in self._logprobs for index in indices):
            self._logprobs.update(zip(indices, policy.logprobs([self._rows[i] for i in indices]), strict=True))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        group = self._rows[index]
        sides = np.split(self._logprobs[index], group.scored_lengths[:1])
        return replace(group, values={"reference_logprobs": [side.tolist() for side in sides]})


def other_reference(job: Job, config: DPOSection) -> str | None:
    """The reference's name, if that is not the policy as it is loaded."""
    name, key = config.reference_model_name, "dpo.reference_model_name"
    if job.evaluates and config.needs_reference and not name:
        name = parent_of(Path(job.config.policy.model_name))
        found = f"{name}, the parent in the model's card" if name else "the model itself, so every pair ties"
        say(f"Reference: {found}; {key} names another")
    if name:
        sizes = [load_model_config(n, key).get_text_config().vocab_size for n in (name, job.config.policy.model_name)]
        if sizes[0] != sizes[1]:
            raise InputError(f"{key}: has {sizes[0]} tokens and the policy {sizes[1]}; they must share a tokenizer")
    return name


def precompute_reference(job: Job, policy: Policy, whose: str) -> Job:
    """The job, with the reference's logprobs in its rows. Later epochs reuse the first's."""
    say(f"Reference: its logprobs are computed now, by {whose}")
    train, validation = _WithReference(job.dataset.train), _WithReference(job.dataset.validation)
    steps = min(job.total_steps, job.steps_per_epoch)
    with share_done("Reference") as show:
        for step in range(1, steps + 1):
            train.score(policy, job.indices(step))
            show(step / steps, f"step {step} of {steps}")
    validation.score(policy, range(len(validation)))
    return replace(job, dataset=replace(job.dataset, train=train, validation=validation))  # type: ignore[arg-type]
