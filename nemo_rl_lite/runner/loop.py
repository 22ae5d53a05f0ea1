"""The training loop of every algorithm: it steps, validates, logs and saves, and restarts after a lost worker."""

import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, NoReturn

from nemo_rl_lite.algorithms.base import Algorithm, StepResult
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.model import Metrics
from nemo_rl_lite.model.optimizer import learning_rate
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.sizes import measure_model
from nemo_rl_lite.runner.callbacks import Callback, call_back
from nemo_rl_lite.runner.export import write_beside_weights
from nemo_rl_lite.runner.prepare import PreparedRun
from nemo_rl_lite.runner.resources import check_disk, report_plan
from nemo_rl_lite.runner.resume import ResumePoint, confirm, find_resume_point
from nemo_rl_lite.runner.saving import Saver
from nemo_rl_lite.runner.signals import StopRequest, deferring_signals
from nemo_rl_lite.runner.summary import headline, summarize_run
from nemo_rl_lite.tracking.best import best_step, describe_step, is_out_of_patience
from nemo_rl_lite.tracking.trackers import Log, tracking
from nemo_rl_lite.tracking.verdict import History
from nemo_rl_lite.utils.errors import Interrupted, ReportedError, RewardError, RunError, WorkerLost
from nemo_rl_lite.utils.terminal import progress, say

MAX_NON_FINITE_STEPS = 3  # in a row


def train(run: PreparedRun, callbacks: Sequence[Callback] = ()) -> None:
    """Trains to the end. After a lost worker it starts new ones, and resumes as a new run would."""
    job = run.job
    started = time.perf_counter()
    stop = StopRequest()
    with job.claim_folders() as folders:
        for restarts in itertools.count():
            resume_point = find_resume_point(job)
            if resume_point.is_finished:
                return
            if not restarts:
                policy = job.config.policy
                sizes = measure_model(policy, load_model_config(policy.model_name, revision=policy.revision))
                check_disk(job, sizes)
            try:
                with run.start(Launch(folders, restarting=restarts > 0)) as algorithm:
                    if not restarts:
                        report_plan(job, sizes, algorithm.policy)
                    _run(algorithm, confirm(job, resume_point, algorithm.policy.checksums), stop, callbacks)
                break
            except WorkerLost as failure:
                _allow_restart(job, failure, restarts, stop)
    summarize_run(job, run.algorithm.headline_metrics, time.perf_counter() - started)
    if stop.number:  # or a sweep would continue
        raise Interrupted(stop.number, "The run had just finished")


def _allow_restart(job: Job, failure: WorkerLost, restarts: int, stop: StopRequest) -> None:
    """Announces a restart, or raises if there may be none."""
    limit = job.config.cluster.max_restarts
    if stop.number:
        raise Interrupted(stop.number, f"The step could not be saved: {failure}") from None
    if restarts == limit or not job.config.checkpointing.enabled:
        key = f"cluster.max_restarts={limit}" if restarts == limit else "checkpointing.enabled=false"
        raise WorkerLost(f"{failure}\nThe workers are not started again, as {key}") from None
    say(f"Restart {restarts + 1} of at most {limit}, since {failure}")


def _run(
    algorithm: Algorithm[Any], resume_point: ResumePoint, stop: StopRequest, callbacks: Sequence[Callback]
) -> None:
    job = algorithm.job
    saver = Saver(job, algorithm.policy, resume_point)
    if resume_point.checkpoint:
        algorithm.resume(resume_point.checkpoint)
    with tracking(job.config, job.folder, resume_point.record, resume_point.step) as log:
        job.checkpoints.tidy()
        metrics = {} if resume_point.checkpoint else _validate(algorithm, 0)
        if metrics:
            call_back(callbacks, 0, metrics)
            log(0, metrics)
            saver.check_metric(metrics, has_updated=False)
        try:
            with deferring_signals(stop) if job.config.checkpointing.enabled else nullcontext():
                if not is_out_of_patience(job.config, log.history):
                    _take_steps(algorithm, resume_point, log, saver, stop, callbacks)
        except ReportedError:
            with suppress(ReportedError):  # a checkpoint under way is worth having, if the workers still answer
                saver.finish(wait=True)
            raise
        model_step = _restore_best(algorithm, log.history)
        with job.folder.writing_model(max(log.history), model_step) as folder:
            algorithm.policy.export(folder)
            write_beside_weights(folder, job.encoder, resume_point.record, model_step)


def _restore_best(algorithm: Algorithm[Any], history: History) -> int:
    """Under early stopping, gives the policy the weights of the best checkpoint. Returns the step that it then has."""
    job = algorithm.job
    last = max(history)
    kept = job.checkpoints.steps() if job.config.schedule.early_stopping_patience else []
    best = best_step(job.config, history, kept)
    if best is None or best == last:
        return last
    algorithm.policy.restore(job.checkpoints.open(best, algorithm.policy.checksums).tensor_files)
    say(f"Model: that of {describe_step(job.config, history, best)}")
    return best


def _take_steps(
    algorithm: Algorithm[Any],
    resume_point: ResumePoint,
    log: Log,
    saver: Saver,
    stop: StopRequest,
    callbacks: Sequence[Callback],
) -> None:
    job = algorithm.job
    non_finite = resume_point.checkpoint.state["non_finite_steps"] if resume_point.checkpoint else 0
    steps = range(resume_point.step + 1, job.total_steps + 1)
    latest: dict[str, Any] = {}  # the state of the last step, unless that is being saved

    def save(step: int) -> None:
        saver.begin(step, latest | {"algorithm": algorithm.state()}, algorithm.tensors())
        latest.clear()

    def save_and_raise(step: int, error: Exception) -> NoReturn:
        """Saves the steps taken, since a failed reward or callback says nothing against them."""
        if latest and job.config.checkpointing.enabled:
            save(step)
        saver.finish(wait=True)
        if not isinstance(error, RewardError):
            raise error
        resumes = f"\nWith output_dir={job.folder.path}, the same command resumes after step {saver.saved_step}"
        raise RewardError(f"{error}{resumes if saver.saved_step else ''}") from error.__cause__

    with progress(job.total_steps, done=resume_point.step) as show, closing(_batches(algorithm, steps)) as batches:
        for step in steps:
            try:
                result = _step(algorithm, step, batches)
            except RewardError as error:
                save_and_raise(step - 1, error)
            seconds = result.metrics["timing/train/total_step_time"]
            show(step, f"{headline(algorithm.headline_metrics, result.metrics, 'train')}, {seconds:.1f} s")
            metrics = dict(result.metrics)
            failure: Exception | None = None
            try:
                metrics |= _validate(algorithm, step)
            except RewardError as error:
                failure = error
            try:
                call_back(callbacks, step, metrics)
            except Exception as error:
                failure = failure or error
            log(step, metrics)  # before it is judged, so that a step that stops the run is on record

            algorithm.check(step, result)
            non_finite = _count_non_finite(job, step, result, non_finite)
            latest.update(metrics=metrics, non_finite_steps=non_finite)
            if failure:
                save_and_raise(step, failure)
            saver.check_metric(metrics, has_updated=bool(result.updates))

            stopped_by = stop.number  # read once, since a signal can come between any two lines
            stops_early = step < job.total_steps and is_out_of_patience(job.config, log.history)
            is_last = bool(stopped_by) or stops_early or step == job.total_steps
            if job.config.checkpointing.enabled and (is_last or saver.is_due(step, log.history)):
                save(step)
            saver.finish(wait=is_last)
            if stopped_by:
                where = f"after step {saver.saved_step}" if saver.saved_step else "at the start"
                raise Interrupted(stopped_by, f"With output_dir={job.folder.path}, the same command resumes {where}")
            if stops_early:
                say(f"Stopping early at step {step}, for {job.config.algorithm}.early_stopping_patience")
                return


def _batches(algorithm: Algorithm[Any], steps: range) -> Generator[list[Any], None, None]:
    """Yields each step's examples. Meanwhile a thread reads the next step's, and lets the algorithm look ahead."""

    def prepare(step: int) -> list[Any]:
        examples = algorithm.job.examples(step)
        algorithm.look_ahead(examples)
        return examples

    examples = algorithm.job.examples(steps[0])
    with ThreadPoolExecutor(1) as thread:
        for following in steps[1:]:
            upcoming = thread.submit(prepare, following)
            yield examples
            examples = upcoming.result()
    yield examples


def _count_non_finite(job: Job, step: int, result: StepResult, before: int) -> int:
    """Returns how many steps in a row have had a non-finite gradient, or raises if that is too many."""
    total = len(result.updates)
    skipped = [number for number, update in enumerate(result.updates, start=1) if not update.was_applied]
    if not skipped:
        return 0
    if len(skipped) == total:
        say(f"Step {step} was skipped and changed nothing: its gradient is not finite")
    else:
        numbers = ", ".join(map(str, skipped))
        say(f"Step {step} skipped update {numbers} of {total}, for a gradient that is not finite, and applied the rest")
    count = before + 1
    if count >= min(MAX_NON_FINITE_STEPS, job.total_steps):
        raise RunError(f"{count} step(s) in a row had a non-finite gradient; check the lr and the precision")
    return count


def _step(algorithm: Algorithm[Any], step: int, batches: Iterator[list[Any]]) -> StepResult:
    """Takes a step, and adds the metrics that every algorithm has."""
    job = algorithm.job
    config = job.config.policy
    lr = learning_rate(config.optimizer.kwargs.lr, config.scheduler, step, job.total_steps)
    trace = job.folder.path / "profile" / f"step_{step}" if step == job.config.logger.profile_step else None
    with algorithm.policy.measuring(trace) as speed:
        result = algorithm.step(step, next(batches), lr)
    if trace:
        say(f"Profile: each policy worker's trace of step {step} is in {trace.parent}")
    metrics = result.metrics | speed
    metrics["train/lr"] = lr
    metrics |= {f"train/source/{name}/share": share for name, share in job.source_shares(step).items()}
    metrics["performance/tokens_per_sec"] = result.tokens / speed["timing/train/total_step_time"]
    if step == 1:
        metrics |= algorithm.policy.precision_metrics
    return replace(result, metrics=metrics)


def _validation_is_due(job: Job, step: int) -> bool:
    schedule = job.config.schedule
    if step == 0:
        return schedule.val_at_start
    return step == job.total_steps or (schedule.val_period > 0 and step % schedule.val_period == 0)


def _validate(algorithm: Algorithm[Any], step: int) -> Metrics:
    if not (algorithm.job.dataset.validation and _validation_is_due(algorithm.job, step)):
        return {}
    metrics = algorithm.validation(step)
    say(f"validation at step {step}: {headline(algorithm.headline_metrics, metrics, 'validation')}")
    return metrics
