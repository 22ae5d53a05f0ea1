"""The training loop of every algorithm: it steps, validates, logs and exports."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.policy import Policy
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.losses.base import LossFunction
from nemo_rl_lite.policy.optimizer import learning_rate
from nemo_rl_lite.terminal import progress, say
from nemo_rl_lite.tracking.run_folder import write_model_card
from nemo_rl_lite.tracking.wandb_run import wandb_run

MAX_NON_FINITE_STEPS = 3  # in a row

Metrics = dict[str, float]
Check = Callable[[int, Metrics], None]  # sees each step's metrics once they are on record, and may stop the run


class Algorithm(Protocol):
    def step(self, step: int, rows: list[Any], upcoming: list[Any] | None, lr: float) -> tuple[Metrics, int]:
        """Trains on a step's rows, and returns its metrics and the tokens that it took. `upcoming` are the next's."""

    def validate(self, step: int, rows: Sequence[Any]) -> Metrics:
        """Metrics without the section's name."""


def in_section(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}


def count_tokens(groups: Sequence[Group]) -> int:
    return sum(sum(group.sequence_lengths) for group in groups)


@dataclass(frozen=True)
class FixedData:
    """An algorithm whose rows are its groups, with one update for each batch."""

    policy: Policy
    loss_fn: LossFunction

    def step(self, step: int, rows: list[Group], upcoming: list[Group] | None, lr: float) -> tuple[Metrics, int]:
        metrics = self.policy.run_batch(rows, self.loss_fn, backward=True) | self.policy.step(lr)
        return in_section("train", metrics), count_tokens(rows)

    def validate(self, step: int, rows: Sequence[Group]) -> Metrics:
        return self.policy.run_batch(rows, self.loss_fn, backward=False)


def _headline(metrics: Metrics, section: str) -> str:
    wanted = "loss", "perplexity", "reward", "accuracy", "grad_norm", "token_mult_prob_error"
    return ", ".join(f"{name} {metrics[key]:.4f}" for name in wanted if (key := f"{section}/{name}") in metrics)


def _validate(job: Job, algorithm: Algorithm, step: int) -> Metrics:
    period = job.config.schedule.val_period
    due = job.config.schedule.val_at_start if step == 0 else step == job.total_steps or (period and step % period == 0)
    if not (due and job.dataset.validation):
        return {}
    metrics = in_section("validation", algorithm.validate(step, job.dataset.validation))
    say(f"validation at step {step}: {_headline(metrics, 'validation')}")
    return metrics


def _steps(job: Job, policy: Policy, algorithm: Algorithm, check: Check | None) -> Iterator[tuple[int, Metrics]]:
    """Yields each step's metrics before judging them, so that a step that stops the run is on record."""
    if metrics := _validate(job, algorithm, 0):
        yield 0, metrics
    config, non_finite = job.config.policy, 0
    batches: Iterator[Any] = itertools.chain(itertools.islice(job.batches(job.dataset.train), job.total_steps), [None])
    with progress(job.total_steps) as show:
        for step, (rows, upcoming) in enumerate(itertools.pairwise(batches), 1):
            lr = learning_rate(config.optimizer.kwargs.lr, config.scheduler, step, job.total_steps)
            started = time.perf_counter()
            metrics, tokens = algorithm.step(step, rows, upcoming, lr)
            seconds = time.perf_counter() - started
            metrics |= {
                "train/lr": lr,
                "timing/train/total_step_time": seconds,
                "performance/tokens_per_sec": tokens / seconds,
                "performance/peak_memory_mib": policy.peak_memory_mib(),
            }
            metrics |= policy.precision_metrics if step == 1 else {}
            show(step, f"{_headline(metrics, 'train')}, {seconds:.1f} s")
            yield step, metrics | _validate(job, algorithm, step)
            if check:
                check(step, metrics)
            non_finite = 0 if math.isfinite(metrics.get("train/grad_norm", 0)) else non_finite + 1
            if non_finite:
                say(f"Step {step} was skipped and changed nothing: its gradient is not finite")
            if non_finite == min(MAX_NON_FINITE_STEPS, job.total_steps):
                raise RunError(
                    f"{non_finite} step(s) in a row had a non-finite gradient; check the lr and the precision"
                )


def _summarize(history: dict[int, Metrics], seconds: float, folder: Path) -> None:
    say(f"Finished {max(history)} steps in {seconds:.0f} s")
    for section in ("train", "validation"):
        steps = [step for step, metrics in history.items() if _headline(metrics, section)]
        for step in dict.fromkeys(steps[:1] + steps[-1:]):
            say(f"  {section} at step {step}: {_headline(history[step], section)}")
    say(f"  metrics: {folder / 'metrics.jsonl'}\n  model: {folder / 'model'}")


def train(job: Job, policy: Policy, algorithm: Algorithm, check: Check | None = None) -> Path:
    """Returns the run's folder."""
    started, config = time.perf_counter(), job.config
    settings = config.model_dump(mode="json") | {"output_dir": str(job.folder.path)}
    if (config.schedule.max_num_steps or 0) > job.total_steps:
        say(f"Steps: {job.total_steps}, since {config.algorithm}.max_num_epochs ends the run before max_num_steps")
    history: dict[int, Metrics] = {}
    job.folder.begin(settings)
    with wandb_run(config.logger, job.folder.path, settings, "run", {}) as log_to_wandb:
        for step, metrics in _steps(job, policy, algorithm, check):
            history[step] = metrics
            job.folder.log(step, metrics)
            log_to_wandb(step, metrics)
        with job.folder.writing_model() as folder:
            policy.export(folder)
            job.encoder.tokenizer.save_pretrained(folder)
            write_model_card(folder, config.algorithm, job.dataset.fingerprint, settings)
    _summarize(history, time.perf_counter() - started, job.folder.path)
    return job.folder.path
