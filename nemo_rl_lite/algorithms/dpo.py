"""Direct preference optimization."""

import functools
from pathlib import Path

from transformers import PreTrainedConfig

from nemo_rl_lite.algorithms.loop import Job, Metrics, train
from nemo_rl_lite.config.schema import DPOConfig, DPOSection
from nemo_rl_lite.data.chat import ChatEncoder, load_tokenizer
from nemo_rl_lite.data.dataset import Dataset, load_pairs
from nemo_rl_lite.errors import InputError, RunError
from nemo_rl_lite.losses.dpo import dpo_loss
from nemo_rl_lite.policy.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.terminal import say
from nemo_rl_lite.tracking.run_folder import RunFolder, timestamped_folder
from nemo_rl_lite.tracking.wandb_run import check_wandb


def run_dpo(config: DPOConfig) -> Path:
    """Trains, and returns the run's folder. Input is checked before any worker starts."""
    quiet_transformers()
    folder = RunFolder(Path(config.output_dir or timestamped_folder("dpo")))
    model_config = load_model_config(config.policy.model_name)
    say(f"Model: {config.policy.model_name} ({model_config.model_type})")
    max_length = config.policy.max_total_sequence_length
    if (limit := position_limit(model_config)) and limit < max_length:
        say(f"Length: at most {limit} tokens, since the model has no more positions")
        max_length = limit
    tokenizer = load_tokenizer(config.policy)
    encoder = ChatEncoder(tokenizer, config.policy.tokenizer.chat_template_kwargs)
    dataset = load_pairs(config.data, encoder, max_length, config.dpo.seed)
    _check_vocabulary(dataset, model_config)
    check_wandb(config.logger)

    loss_fn = functools.partial(dpo_loss, config.dpo)
    check_first_step = functools.partial(_check_reference, config.dpo)
    return train(Job("dpo", config, config.dpo, folder, tokenizer, dataset, loss_fn, check_first_step))


def _check_vocabulary(dataset: Dataset, model_config: PreTrainedConfig) -> None:
    groups = dataset.train + dataset.validation
    largest = max(max(ids) for group in groups for ids in (group.prompt, *group.continuations))
    if largest >= (size := model_config.get_text_config().vocab_size):
        raise InputError(f"policy.tokenizer: gives the token id {largest}, but the model has only {size} tokens")


def _check_reference(config: DPOSection, metrics: Metrics) -> None:
    """Until the first update the policy is the reference, so any difference is a fault in the numerics."""
    difference = metrics["train/ref_logprob_max_abs_diff"]
    if difference == 0:
        say("Exactness: at step 1 the reference's and the policy's logprobs are equal to the bit")
        return
    problem = (
        f"at step 1 the reference's and the policy's logprobs differ by up to {difference:.3g}, with equal weights"
    )
    if config.require_exact_reference:
        raise RunError(
            f"{problem}. Some layer is random, or computes differently with gradients than without. "
            "On a GPU, try policy.deterministic=true; dpo.require_exact_reference=false trains regardless"
        )
    say(f"Warning: {problem}")
