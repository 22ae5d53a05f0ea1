"""All that a run checks and prepares before any worker starts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.sft.config import SFTConfig
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import CheckpointStore
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.tokenizer import load_tokenizer
from nemo_rl_lite.data.dataset import Dataset, indices_of_step, load_dataset
from nemo_rl_lite.data.records import Recipe
from nemo_rl_lite.model.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.rollout.rewards.builtin import COMPARING
from nemo_rl_lite.tracking.run_folder import RunFolder, timestamped_folder
from nemo_rl_lite.tracking.tensorboard_run import check_tensorboard
from nemo_rl_lite.tracking.wandb_run import check_wandb
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import lock_dir
from nemo_rl_lite.utils.terminal import say

SAMPLE_ROWS = 32


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: RunFolder
    checkpoints: CheckpointStore
    encoder: ChatEncoder
    dataset: Dataset
    max_length: int  # policy.max_total_sequence_length, or the model's limit if that is lower
    evaluates: bool  # it then validates once, and takes no step

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.dataset.train) / self.config.examples_per_step)

    @property
    def total_steps(self) -> int:
        in_epochs = self.steps_per_epoch * self.config.schedule.max_num_epochs
        return 0 if self.evaluates else min(in_epochs, self.config.schedule.max_num_steps or in_epochs)

    def indices(self, step: int) -> list[int]:
        config = self.config
        return indices_of_step(
            step, len(self.dataset.train), config.examples_per_step, config.data.shuffle, config.schedule.seed
        )

    def rows(self, step: int) -> list[Any]:
        return [self.dataset.train[index] for index in self.indices(step)]

    @property
    def sample(self) -> list[Group]:
        """Some of the first step's rows. In GRPO, which has no completions yet, a prompt continues its first token."""
        rows = [self.dataset.train[index] for index in self.indices(1)[:SAMPLE_ROWS]]
        return [row if isinstance(row, Group) else Group(row.ids[:1], [row.ids[1:] or row.ids]) for row in rows]

    @contextmanager
    def claim_folders(self) -> Iterator[tuple[Path, ...]]:
        """Keeps other runs out of those that this one writes in."""
        keys = {self.folder.path.resolve(): "output_dir"}
        if self.config.checkpointing.enabled:
            keys.setdefault(self.checkpoints.folder.resolve(), "checkpointing.checkpoint_dir")
        with ExitStack() as claims:
            for folder, key in keys.items():
                claims.enter_context(lock_dir(folder, key))
            yield tuple(keys)


def load_data(config: RunConfig, evaluates: bool = False) -> tuple[ChatEncoder, Dataset, int]:
    """Reads no weights. The last value is the most tokens that a sequence may have."""
    quiet_transformers()
    model_config = load_model_config(config.policy.model_name)
    say(f"Model: {config.policy.model_name} ({model_config.model_type})")
    max_length = config.policy.max_total_sequence_length
    if (limit := position_limit(model_config, samples=isinstance(config, GRPOConfig))) and limit < max_length:
        say(f"Length: at most {limit} tokens, since the model has no more positions")
        max_length = limit
    encoder = ChatEncoder(load_tokenizer(config.policy), config.policy.tokenizer.chat_template_kwargs)
    recipe = Recipe(
        config.algorithm,
        max_length,
        last_turn_only=isinstance(config, SFTConfig) and config.sft.scored_turns == "last",
        needs_answers=isinstance(config, GRPOConfig) and not COMPARING.keys().isdisjoint(config.grpo.rewards),
    )
    dataset = load_dataset(config.data, recipe, encoder, config.schedule.seed, evaluates)
    if dataset.largest_id >= (size := model_config.get_text_config().vocab_size):
        raise InputError(
            f"policy.tokenizer: gives the token id {dataset.largest_id}, but the model has only {size} tokens"
        )
    return encoder, dataset, max_length


def _check_ranking(job: Job) -> None:
    config, period = job.config.checkpointing, job.config.schedule.val_period
    if not (config.enabled and config.metric_name):
        return
    if config.metric_name.startswith("validation/") and not (
        job.dataset.validation and period and not config.save_period % period
    ):
        raise InputError(
            f"checkpointing.metric_name: {config.metric_name} needs validation data, and a checkpointing.save_period "
            f"({config.save_period}) that is a multiple of {job.config.algorithm}.val_period ({period})"
        )
    best = "highest" if config.prefers_higher else "lowest"
    say(f"Checkpoints: the best are those with the {best} {config.metric_name}")


def prepare_job(config: RunConfig, evaluates: bool) -> Job:
    folder = RunFolder(Path(config.output_dir or timestamped_folder(config.algorithm)))
    checkpoints = Path(config.checkpointing.checkpoint_dir or folder.path / "checkpoints").expanduser().absolute()
    if not evaluates:
        folder.check_usable()
    job = Job(
        config, folder, CheckpointStore(checkpoints, config.checkpointing), *load_data(config, evaluates), evaluates
    )
    if evaluates:
        return job
    check_wandb(config.logger)
    check_tensorboard(config.logger)
    _check_ranking(job)
    if (config.schedule.max_num_steps or 0) > job.total_steps:
        say(f"Steps: {job.total_steps}, since {config.algorithm}.max_num_epochs ends the run before max_num_steps")
    if (config.logger.profile_step or 0) > job.total_steps:
        raise InputError(f"logger.profile_step: the run has only {job.total_steps} steps")
    return job
