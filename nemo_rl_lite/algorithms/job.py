"""All that a run checks and prepares before any worker starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.chat import ChatEncoder, load_tokenizer
from nemo_rl_lite.data.dataset import Dataset, batches, load_pairs, load_prompts
from nemo_rl_lite.errors import InputError
from nemo_rl_lite.policy.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.terminal import say
from nemo_rl_lite.tracking.run_folder import RunFolder, timestamped_folder
from nemo_rl_lite.tracking.wandb_run import check_wandb


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: RunFolder
    tokenizer: PreTrainedTokenizerBase
    encoder: ChatEncoder
    dataset: Dataset
    max_length: int  # policy.max_total_sequence_length, or the model's limit if that is lower

    @property
    def total_steps(self) -> int:
        schedule = self.config.schedule
        in_epochs = math.ceil(len(self.dataset.train) / self.config.rows_per_step) * schedule.max_num_epochs
        return min(in_epochs, schedule.max_num_steps or in_epochs)

    def batches(self) -> Iterator[list[Any]]:
        """Each step's rows."""
        config, schedule = self.config, self.config.schedule
        return batches(
            self.dataset.train, config.rows_per_step, schedule.max_num_epochs, config.data.shuffle, schedule.seed
        )


def prepare_job(config: RunConfig) -> Job:
    quiet_transformers()
    folder = RunFolder(Path(config.output_dir or timestamped_folder(config.algorithm)))
    model_config = load_model_config(config.policy.model_name)
    say(f"Model: {config.policy.model_name} ({model_config.model_type})")
    max_length = config.policy.max_total_sequence_length
    if (limit := position_limit(model_config)) and limit < max_length:
        say(f"Length: at most {limit} tokens, since the model has no more positions")
        max_length = limit
    tokenizer = load_tokenizer(config.policy)
    encoder = ChatEncoder(tokenizer, config.policy.tokenizer.chat_template_kwargs)
    load = load_prompts if config.algorithm == "grpo" else load_pairs
    dataset = load(config.data, encoder, max_length, config.schedule.seed)
    if config.algorithm != "grpo":
        _check_vocabulary(dataset, model_config)
    check_wandb(config.logger)
    return Job(config, folder, tokenizer, encoder, dataset, max_length)


def _check_vocabulary(dataset: Dataset, model_config: PreTrainedConfig) -> None:
    groups = dataset.train + dataset.validation
    largest = max(max(ids) for group in groups for ids in (group.prompt, *group.continuations))
    if largest >= (size := model_config.get_text_config().vocab_size):
        raise InputError(f"policy.tokenizer: gives the token id {largest}, but the model has only {size} tokens")
