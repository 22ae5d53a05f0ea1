"""A run's config, data and folders: all that is ready before any worker starts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import CheckpointStore
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.dataset import Dataset
from nemo_rl_lite.data.mixture import indices_of_step
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.utils.files import lock_dir

CALIBRATION_EXAMPLES = 32


def _as_group(example: Group | Prompt) -> Group:
    if isinstance(example, Group):
        return example
    return Group(example.ids[:1], [example.ids[1:] or example.ids])  # a prompt continues its own first token


@dataclass(frozen=True)
class Provenance:
    """What a run was started with, for its record."""

    settings: dict[str, Any]  # as the user gave them
    revisions: dict[str, str]  # the commit of each hub model, by its role
    code: dict[str, dict[str, str]]  # the hashes of users' source, by the key that names it


@dataclass(frozen=True)
class Job:
    config: RunConfig  # with the hub's revisions pinned
    folder: RunFolder
    checkpoints: CheckpointStore
    encoder: ChatEncoder
    dataset: Dataset
    max_length: int  # policy.max_total_sequence_length, or the model's context length if that is lower
    evaluates: bool  # it then validates once, and takes no step
    provenance: Provenance

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.dataset.train) / self.config.examples_per_step)

    @property
    def total_steps(self) -> int:
        if self.evaluates:
            return 0
        in_epochs = self.steps_per_epoch * self.config.schedule.max_num_epochs
        return min(in_epochs, self.config.schedule.max_num_steps or in_epochs)

    def indices(self, step: int) -> list[int]:
        config = self.config
        count = len(self.dataset.train)
        size = config.examples_per_step
        return indices_of_step(step, count, size, config.data.shuffle, config.schedule.seed, self.dataset.mixture)

    def source_shares(self, step: int) -> dict[str, float]:
        """Returns the share of a step's examples that each source of a mixture has."""
        mixture = self.dataset.mixture
        if mixture is None:
            return {}
        sources = mixture.sources_of(self.indices(step))
        return {name: float((sources == index).mean()) for index, name in enumerate(mixture.names)}

    def examples(self, step: int) -> list[Any]:
        return [self.dataset.train[index] for index in self.indices(step)]

    @property
    def sample(self) -> list[Group]:
        """Some of the first step's examples, on which FP8 measures its first scales."""
        return [_as_group(self.dataset.train[index]) for index in self.indices(1)[:CALIBRATION_EXAMPLES]]

    @contextmanager
    def claim_folders(self) -> Iterator[tuple[Path, ...]]:
        """Locks the folders that the run writes in, and yields them."""
        keys = {self.folder.path.resolve(): "output_dir"}
        if self.config.checkpointing.enabled:
            keys.setdefault(self.checkpoints.folder.resolve(), "checkpointing.checkpoint_dir")
        with ExitStack() as claims:
            for folder, key in keys.items():
                claims.enter_context(lock_dir(folder, key))
            yield tuple(keys)
