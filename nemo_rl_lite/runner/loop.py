"""The training loop of every algorithm: it steps, validates, logs and saves, and starts again after a lost worker."""

import itertools
import math
import time
from contextlib import nullcontext, suppress

from nemo_rl_lite.algorithms.base import Algorithm, Metrics, Start, in_section
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.model.optimizer import learning_rate
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.sizes import measure_model
from nemo_rl_lite.runner.resources import check_disk, report_plan
from nemo_rl_lite.runner.resume import ResumePoint, confirm, find_resume_point
from nemo_rl_lite.runner.saving import Saver
from nemo_rl_lite.runner.signals import StopRequest, deferring_signals
from nemo_rl_lite.tracking.model_card import write_model_card
from nemo_rl_lite.tracking.run_folder import REPORT
from nemo_rl_lite.tracking.trackers import Log, tracking
from nemo_rl_lite.tracking.verdict import findings, verdict
from nemo_rl_lite.utils.errors import Interrupted, ReportedError, RunError, WorkerLost
from nemo_rl_lite.utils.terminal import progress, say

MAX_NON_FINITE_STEPS = 3  # in a row


def train(job: Job, start: Start) -> None:
    started, stop, limit = time.perf_counter(), StopRequest(), job.config.cluster.max_restarts
    with job.claim_folders() as folders:
        for restarts in itertools.count():
            if (beginning := find_resume_point(job)).is_finished:
                return
            if not restarts:
                model = measure_model(job.config.policy, load_model_config(job.config.policy.model_name))
                check_disk(job, model)
            try:
                with start(job, Launch(folders, restarting=restarts > 0)) as algorithm:
                    if not restarts:
                        report_plan(job, model, algorithm.policy)
                    _run(algorithm, confirm(job, beginning, algorithm.policy.checksums), stop)
                break
            except WorkerLost as loss:
                if stop.number:
                    raise Interrupted(stop.number, f"The step could not be saved: {loss}") from None
                if restarts == limit or not job.config.checkpointing.enabled:
                    key = f"cluster.max_restarts={limit}" if restarts == limit else "checkpointing.enabled=false"
                    raise WorkerLost(f"{loss}\nThe workers are not started again, as {key}") from None
                say(f"Restart {restarts + 1} of at most {limit}, since {loss}")
    _summarize(job, time.perf_counter() - started)
    if stop.number:  # or a sweep would go on
        raise Interrupted(stop.number, "The run had just finished")


def _run(algorithm: Algorithm, beginning: ResumePoint, stop: StopRequest) -> None:
    job, record, saver = algorithm.job, beginning.record, Saver(algorithm.job, algorithm.policy, beginning)
    if checkpoint := beginning.checkpoint:
        algorithm.resume(checkpoint)
    with tracking(job.config, job.folder, record, beginning.step, job.total_steps) as log:
        job.checkpoints.tidy()
        if not checkpoint and (metrics := _validate(algorithm, 0)):
            log(0, metrics)
            saver.check_metric(metrics)
        try:
            with deferring_signals(stop) if job.config.checkpointing.enabled else nullcontext():
                _take_steps(algorithm, beginning, log, saver, stop)
        except ReportedError:
            with suppress(ReportedError):  # a checkpoint under way is worth having, if the workers still answer
                saver.finish(wait=True)
            raise
        with job.folder.writing_model(job.total_steps) as folder:
            algorithm.policy.export(folder)
            job.encoder.tokenizer.save_pretrained(folder)
            write_model_card(folder, job.config.algorithm, job.dataset.fingerprint, record["settings"])


def _take_steps(algorithm: Algorithm, beginning: ResumePoint, log: Log, saver: Saver, stop: StopRequest) -> None:
    job, non_finite = algorithm.job, beginning.checkpoint.state["non_finite_steps"] if beginning.checkpoint else 0
    with progress(job.total_steps, done=beginning.step) as show:
        for step in range(beginning.step + 1, job.total_steps + 1):
            metrics = _step(algorithm, step)
            show(step, f"{_headline(metrics, 'train')}, {metrics['timing/train/total_step_time']:.1f} s")
            metrics |= _validate(algorithm, step)
            log(step, metrics)  # before it is judged, so that a step that stops the run is on record
            algorithm.check(step, metrics)
            saver.check_metric(metrics)
            non_finite = 0 if math.isfinite(metrics.get("train/grad_norm", 0)) else non_finite + 1
            if non_finite:
                say(f"Step {step} was skipped and changed nothing: its gradient is not finite")
            if non_finite >= min(MAX_NON_FINITE_STEPS, job.total_steps):
                raise RunError(
                    f"{non_finite} step(s) in a row had a non-finite gradient; check the lr and the precision"
                )
            stopped_by = stop.number  # read once, since a signal can come between any two lines
            if stopped_by or saver.is_due(step):
                saver.begin(step, {"metrics": metrics, "non_finite_steps": non_finite, "algorithm": algorithm.state()})
            saver.finish(wait=bool(stopped_by) or step == job.total_steps)
            if stopped_by:
                where = f"after step {saver.saved_step}" if saver.saved_step else "at the start"
                raise Interrupted(stopped_by, f"With output_dir={job.folder.path}, the same command goes on {where}")


def _step(algorithm: Algorithm, step: int) -> Metrics:
    job, policy, config = algorithm.job, algorithm.policy, algorithm.job.config.policy
    lr, rows = learning_rate(config.optimizer.kwargs.lr, config.scheduler, step, job.total_steps), job.rows(step)
    trace = job.folder.path / "profile" / f"step_{step}" if step == job.config.logger.profile_step else None
    with policy.measuring(trace) as speed:
        metrics, tokens = algorithm.step(step, rows, lr)
    if trace:
        say(f"Profile: each policy worker's trace of step {step} is in {trace.parent}")
    metrics |= speed | {"train/lr": lr, "performance/tokens_per_sec": tokens / speed["timing/train/total_step_time"]}
    return metrics | (policy.precision_metrics if step == 1 else {})


def _validate(algorithm: Algorithm, step: int) -> Metrics:
    job, period = algorithm.job, algorithm.job.config.schedule.val_period
    due = job.config.schedule.val_at_start if step == 0 else step == job.total_steps or (period and step % period == 0)
    if not (due and job.dataset.validation):
        return {}
    metrics = in_section("validation", algorithm.validate(step, job.dataset.validation))
    say(f"validation at step {step}: {_headline(metrics, 'validation')}")
    return metrics


def _headline(metrics: Metrics, section: str) -> str:
    wanted = "loss", "perplexity", "reward", "accuracy", "grad_norm", "token_mult_prob_error"
    return ", ".join(f"{name} {metrics[key]:.4f}" for name in wanted if (key := f"{section}/{name}") in metrics)


def _summarize(job: Job, seconds: float) -> None:
    history, folder = job.folder.history(), job.folder.path
    say(f"Finished {job.total_steps} steps in {seconds:.0f} s")
    for section in ("train", "validation"):
        steps = [step for step, metrics in history.items() if _headline(metrics, section)]
        for step in dict.fromkeys(steps[:1] + steps[-1:]):
            say(f"  {section} at step {step}: {_headline(history[step], section)}")
    say(f"  numerics: {verdict(findings(job.config, history))[1]}")
    for label, name in (("metrics", "metrics.jsonl"), ("report", REPORT), ("model", "model")):
        say(f"  {label}: {folder / name}")
