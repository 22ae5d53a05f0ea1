"""All that a run checks and prepares before any worker starts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.grpo import GRPOConfig
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.sft import SFTConfig
from nemo_rl_lite.data.chat import ChatEncoder
from nemo_rl_lite.data.dataset import Dataset, batches, load_dataset
from nemo_rl_lite.data.records import Recipe
from nemo_rl_lite.data.tokenizer import load_tokenizer
from nemo_rl_lite.errors import InputError
from nemo_rl_lite.policy.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.rewards.builtin import COMPARING
from nemo_rl_lite.terminal import say
from nemo_rl_lite.tracking.run_folder import RunFolder, timestamped_folder
from nemo_rl_lite.tracking.wandb_run import check_wandb


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: RunFolder
    encoder: ChatEncoder
    dataset: Dataset
    max_length: int  # policy.max_total_sequence_length, or the model's limit if that is lower

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.dataset.train) / self.config.rows_per_step)

    @property
    def total_steps(self) -> int:
        in_epochs = self.steps_per_epoch * self.config.schedule.max_num_epochs
        return min(in_epochs, self.config.schedule.max_num_steps or in_epochs)

    def batches(self, rows: Sequence[Any]) -> Iterator[list[Any]]:
        """Each step's share of the training rows, or of anything as long."""
        config, schedule = self.config, self.config.schedule
        return batches(rows, config.rows_per_step, schedule.max_num_epochs, config.data.shuffle, schedule.seed)


def load_data(config: RunConfig) -> tuple[ChatEncoder, Dataset, int]:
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
    dataset = load_dataset(config.data, recipe, encoder, config.schedule.seed)
    if dataset.largest_id >= (size := model_config.get_text_config().vocab_size):
        raise InputError(
            f"policy.tokenizer: gives the token id {dataset.largest_id}, but the model has only {size} tokens"
        )
    return encoder, dataset, max_length


def prepare_job(config: RunConfig) -> Job:
    folder = RunFolder(Path(config.output_dir or timestamped_folder(config.algorithm)))
    job = Job(config, folder, *load_data(config))
    check_wandb(config.logger)
    return job
