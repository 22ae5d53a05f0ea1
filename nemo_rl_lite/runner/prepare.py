"""Loads a run's data, and checks all that can be checked before any worker starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.algorithms.job import Job, Provenance
from nemo_rl_lite.algorithms.registry import algorithm_class
from nemo_rl_lite.checkpoint.store import CheckpointStore
from nemo_rl_lite.cluster.group import FIRST_LAUNCH, Launch
from nemo_rl_lite.cluster.launch import start_cluster
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.data.builder import GroupBuilder
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.tokenizer import load_tokenizer, new_tokens
from nemo_rl_lite.data.dataset import Dataset, Rows, load_dataset
from nemo_rl_lite.data.records import Recipe
from nemo_rl_lite.model.first_adapter import with_adapters_settings
from nemo_rl_lite.model.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.model.stopping import configured_stop_ids
from nemo_rl_lite.model.vocabulary import resized_vocabulary
from nemo_rl_lite.runner.revisions import find_revisions, pinned
from nemo_rl_lite.tracking.learning import judge_settings
from nemo_rl_lite.tracking.run_folder import RunFolder, timestamped_folder
from nemo_rl_lite.tracking.tensorboard_run import check_tensorboard
from nemo_rl_lite.tracking.wandb_client import check_wandb
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say, warn
from nemo_rl_lite.utils.user_code import sources_of


class LoadedEncoder(NamedTuple):
    encoder: ChatEncoder
    model_config: PreTrainedConfig
    vocabulary: int  # with the added tokens


class LoadedData(NamedTuple):
    builder: GroupBuilder
    encoder: ChatEncoder
    dataset: Dataset
    max_length: int


class PreparedRun(NamedTuple):
    job: Job
    algorithm: Algorithm[Any]

    @contextmanager
    def start(self, launch: Launch = FIRST_LAUNCH) -> Iterator[Algorithm[Any]]:
        """Starts new workers, and yields the algorithm once they hold the run's first weights."""
        with start_cluster(self.job.config.cluster, self.algorithm.engine_spec, launch) as cluster:
            try:
                self.algorithm.start(self.job, cluster)
                yield self.algorithm
            finally:
                self.algorithm.stop()


def _vocabulary(config: RunConfig, model_config: PreTrainedConfig) -> int:
    """Returns the model's number of tokens, once it has the added ones."""
    size = model_config.get_text_config().vocab_size
    added = new_tokens(config.policy)
    resized = resized_vocabulary(size, added)
    if resized > size:
        say(f"Vocabulary: resized from {size} to {resized} tokens")
    lora = config.policy.dtensor_cfg.lora_cfg
    if added and lora.enabled and not lora.modules_to_save:
        warn(
            "LoRA does not train the embeddings of policy.tokenizer.add_tokens, and adapter/ does not hold them. "
            "Use model/, or name the embedding and the head in policy.dtensor_cfg.lora_cfg.modules_to_save"
        )
    return resized


def _encoder(config: RunConfig, model_config: PreTrainedConfig, vocabulary: int) -> ChatEncoder:
    policy = config.policy
    asked = (config.generation and config.generation.stop_token_ids) or []
    if max(asked, default=0) >= vocabulary:
        raise InputError(f"policy.generation.stop_token_ids: has {max(asked)}, but the model only {vocabulary} tokens")
    listed = configured_stop_ids(policy.model_name, policy.revision, model_config)
    configured = [token for token in listed if 0 <= token < vocabulary]
    kwargs = policy.tokenizer.chat_template_kwargs
    return ChatEncoder(load_tokenizer(policy), kwargs, config.data.special_tokens, [*configured, *asked])


def load_encoder(config: RunConfig) -> LoadedEncoder:
    quiet_transformers()
    revision = config.policy.revision
    model_config = load_model_config(config.policy.model_name, revision=revision)
    at_revision = f", at revision {revision}" if revision else ""
    say(f"Model: {config.policy.model_name} ({model_config.model_type}){at_revision}")
    vocabulary = _vocabulary(config, model_config)
    return LoadedEncoder(_encoder(config, model_config, vocabulary), model_config, vocabulary)


def load_data(config: RunConfig, evaluates: bool = False, rows: Rows | None = None) -> LoadedData:
    """Tokenizes the data, or finds it in the cache. It reads no weights."""
    encoder, model_config, vocabulary = load_encoder(config)
    max_length = config.policy.max_total_sequence_length
    context_length = position_limit(model_config, samples=config.generation is not None)
    if context_length and context_length < max_length:
        say(f"Length: at most {context_length} tokens, which is the model's context length")
        max_length = context_length

    builder = algorithm_class(config.algorithm).group_builder(config)
    dataset = load_dataset(config.data, Recipe(builder, max_length), encoder, config.schedule.seed, evaluates, rows)
    if dataset.largest_id >= vocabulary:
        raise InputError(
            f"policy.tokenizer: gives the token id {dataset.largest_id}, but the model has only {vocabulary} tokens"
        )
    return LoadedData(builder, encoder, dataset, max_length)


def _check_early_stopping(job: Job) -> None:
    schedule = job.config.schedule
    if not schedule.early_stopping_patience:
        return
    name = job.config.algorithm
    if not (job.dataset.validation and schedule.val_period):
        raise InputError(f"{name}.early_stopping_patience needs validation data, and a {name}.val_period above 0")
    metric = job.config.ranking.metric_name or ""
    if not metric.startswith("validation/"):
        raise InputError(f"checkpointing.metric_name: early stopping needs a validation metric, got {metric}")
    say(f"Early stopping: after {schedule.early_stopping_patience} validation(s) without a better {metric}")


def _check_ranking(job: Job) -> None:
    """Checks that the best checkpoints will have the metric that ranks them."""
    config = job.config.retention
    if not (config.enabled and config.metric_name):
        return
    period = job.config.schedule.val_period
    saves_the_best = job.config.schedule.early_stopping_patience
    validates_at_saves = job.dataset.validation and period and (saves_the_best or config.save_period % period == 0)
    if config.metric_name.startswith("validation/") and not validates_at_saves:
        raise InputError(
            f"checkpointing.metric_name: {config.metric_name} needs validation data, and a checkpointing.save_period "
            f"({config.save_period}) that is a multiple of {job.config.algorithm}.val_period ({period})"
        )
    best = "highest" if config.prefers_higher else "lowest"
    say(f"Checkpoints: the best are those with the {best} {config.metric_name}")


def _describe_training(job: Job) -> str:
    policy = job.config.policy
    schedule = policy.scheduler
    steps = job.total_steps
    warmup = f" after {schedule.warmup_of(steps)} step(s) of warm-up" if schedule.warmup_of(steps) else ""
    lora = f", LoRA of rank {policy.dtensor_cfg.lora_cfg.dim}" if policy.dtensor_cfg.lora_cfg.enabled else ""
    return (
        f"Training: {job.config.algorithm}{lora}, {steps} steps ({steps / job.steps_per_epoch:.3g} epochs) of "
        f"{job.config.examples_per_step} examples; {policy.optimizer.name} at a rate of "
        f"{policy.optimizer.kwargs.lr:g}, {schedule.name}{warmup}"
    )


def _check_training(job: Job) -> None:
    config = job.config
    say(_describe_training(job))
    for finding in judge_settings(config, job.total_steps):
        warn(f"{finding.title_clause}. {finding.text}")
    _check_early_stopping(job)
    check_wandb(config.logger)
    check_tensorboard(config.logger)
    _check_ranking(job)
    if (config.schedule.max_num_steps or 0) > job.total_steps:
        say(f"Steps: {job.total_steps}, since {config.algorithm}.max_num_epochs ends the run before max_num_steps")
    if (config.logger.profile_step or 0) > job.total_steps:
        raise InputError(f"logger.profile_step: the run has only {job.total_steps} steps")


def _earlier_record(folder: RunFolder, checkpoints: CheckpointStore) -> dict[str, Any]:
    """Returns the record of the run that this one resumes or branches from, or nothing for a new one."""
    record = folder.record()
    if record:
        return record
    checkpoint = checkpoints.latest(hasher=None)
    return checkpoint.state["run"] if checkpoint else {}


def _users_code(config: RunConfig) -> dict[str, dict[str, str]]:
    """Returns the hashes of the users' source that the algorithm has imported, by the key that names each function."""
    name = config.algorithm
    code = {f"{name}'s loss": sources_of(name)}
    for key, value in leaves(config.schedule.model_dump(), name):
        texts = value if isinstance(value, list) else [value]
        code[key] = {file: digest for text in texts for file, digest in sources_of(text).items()}
    return {key: digests for key, digests in code.items() if digests}


def prepare_run(config: RunConfig, evaluates: bool = False, rows: Rows | None = None) -> PreparedRun:
    algorithm = algorithm_class(config.algorithm).create(config)
    folder = RunFolder(Path(config.output_dir or timestamped_folder(config.algorithm)))
    if not evaluates:
        folder.check_usable()
    checkpoint_dir = Path(config.checkpointing.checkpoint_dir or folder.path / "checkpoints")
    checkpoints = CheckpointStore(checkpoint_dir.expanduser().absolute(), config.retention)
    revisions = find_revisions(config, {} if evaluates else _earlier_record(folder, checkpoints))
    provenance = Provenance(config.model_dump(mode="json"), revisions, _users_code(config))
    config = pinned(config, revisions)
    config = config.model_copy(update={"policy": with_adapters_settings(config.policy)})
    data = load_data(config, evaluates, rows)
    job = Job(config, folder, checkpoints, data.encoder, data.dataset, data.max_length, evaluates, provenance)
    if not evaluates:
        _check_training(job)
    algorithm.prepare(job)
    return PreparedRun(job, algorithm)
