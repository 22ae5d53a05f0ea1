"""The training loop of every algorithm: it steps, validates, logs and exports."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.policy import Policy, start_workers
from nemo_rl_lite.config.schema import RunConfig, ScheduleConfig
from nemo_rl_lite.data.dataset import Dataset, batches
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.losses.base import LossFunction
from nemo_rl_lite.policy.optimizer import learning_rate
from nemo_rl_lite.terminal import progress, say
from nemo_rl_lite.tracking.run_folder import RunFolder, write_model_card
from nemo_rl_lite.tracking.wandb_run import wandb_run

MAX_NON_FINITE_STEPS = 3  # in a row

Metrics = dict[str, float]


@dataclass(frozen=True)
class Job:
    algorithm: str
    config: RunConfig
    schedule: ScheduleConfig
    folder: RunFolder
    tokenizer: PreTrainedTokenizerBase
    dataset: Dataset
    loss_fn: LossFunction
    check_first_step: Callable[[Metrics], None]

    @property
    def total_steps(self) -> int:
        per_epoch = math.ceil(len(self.dataset.train) / self.config.policy.train_global_batch_size)
        in_epochs = per_epoch * self.schedule.max_num_epochs
        return min(in_epochs, self.schedule.max_num_steps or in_epochs)


def _headline(metrics: Metrics, section: str) -> str:
    names = [name for name in ("loss", "accuracy", "grad_norm") if f"{section}/{name}" in metrics]
    return ", ".join(f"{name} {metrics[f'{section}/{name}']:.4f}" for name in names)


def _train_step(job: Job, policy: Policy, step: int, groups: list[Group]) -> Metrics:
    config = job.config.policy
    lr = learning_rate(config.optimizer.kwargs.lr, config.scheduler, step, job.total_steps)
    started = time.perf_counter()
    metrics = {**policy.run_batch(groups, job.loss_fn, backward=True), "grad_norm": policy.step(lr), "lr": lr}
    seconds = time.perf_counter() - started
    return {
        **{f"train/{name}": value for name, value in metrics.items()},
        "timing/train/total_step_time": seconds,
        "performance/tokens_per_sec": sum(sum(group.sequence_lengths) for group in groups) / seconds,
        "performance/peak_memory_mib": policy.peak_memory_mib(),
    }


def _validate(job: Job, policy: Policy, step: int) -> Metrics:
    period = job.schedule.val_period
    due = job.schedule.val_at_start if step == 0 else step == job.total_steps or (period and step % period == 0)
    if not (due and job.dataset.validation):
        return {}
    results = policy.run_batch(job.dataset.validation, job.loss_fn, backward=False)
    metrics = {f"validation/{name}": value for name, value in results.items()}
    say(f"validation at step {step}: {_headline(metrics, 'validation')}")
    return metrics


def _steps(job: Job, policy: Policy) -> Iterator[tuple[int, Metrics]]:
    """Yields each step's metrics before judging them, so that a step that stops the run is on record."""
    size, schedule = job.config.policy.train_global_batch_size, job.schedule
    all_batches = batches(job.dataset.train, size, schedule.max_num_epochs, job.config.data.shuffle, schedule.seed)
    if metrics := _validate(job, policy, 0):
        yield 0, metrics
    non_finite = 0
    with progress(job.total_steps) as show:
        for step, groups in enumerate(itertools.islice(all_batches, job.total_steps), 1):
            metrics = _train_step(job, policy, step, groups)
            show(step, f"{_headline(metrics, 'train')}, {metrics['timing/train/total_step_time']:.1f} s")
            yield step, metrics | _validate(job, policy, step)
            if step == 1:
                job.check_first_step(metrics)
            non_finite = 0 if math.isfinite(metrics["train/grad_norm"]) else non_finite + 1
            if non_finite:
                say(f"Step {step} was skipped and changed nothing: its gradient is not finite")
            if non_finite == min(MAX_NON_FINITE_STEPS, job.total_steps):
                raise RunError(
                    f"{non_finite} step(s) in a row had a non-finite gradient; check the lr and the precision"
                )


def _summarize(history: dict[int, Metrics], seconds: float, folder: Path) -> None:
    say(f"Finished {max(history)} steps in {seconds:.0f} s")
    for section in ("train", "validation"):
        steps = [step for step, metrics in history.items() if f"{section}/loss" in metrics]
        for step in dict.fromkeys(steps[:1] + steps[-1:]):
            say(f"  {section} at step {step}: {_headline(history[step], section)}")
    say(f"  metrics: {folder / 'metrics.jsonl'}\n  model: {folder / 'model'}")


def train(job: Job) -> Path:
    """Returns the run's folder."""
    started = time.perf_counter()
    settings = job.config.model_dump(mode="json") | {"output_dir": str(job.folder.path)}
    if job.schedule.max_num_steps and job.schedule.max_num_steps > job.total_steps:
        say(f"Steps: {job.total_steps}, since {job.algorithm}.max_num_epochs ends the run before max_num_steps")
    history: dict[int, Metrics] = {}
    with start_workers(job.config.cluster) as workers:
        policy = Policy(workers, job.config.policy)
        job.folder.begin(settings)
        with wandb_run(job.config.logger, job.folder.path, settings) as log_to_wandb:
            for step, metrics in _steps(job, policy):
                history[step] = metrics
                job.folder.log(step, metrics)
                log_to_wandb(step, metrics)
            with job.folder.writing_model() as folder:
                policy.export(folder)
                job.tokenizer.save_pretrained(folder)
                write_model_card(folder, job.algorithm, job.dataset.fingerprint(), settings)
    _summarize(history, time.perf_counter() - started, job.folder.path)
    return job.folder.path
