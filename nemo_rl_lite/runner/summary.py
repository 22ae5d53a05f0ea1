"""Prints how a run, or a sweep of runs, has ended."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.best import best_step, describe_step
from nemo_rl_lite.tracking.learning import all_findings
from nemo_rl_lite.tracking.run_folder import METRICS, REPORT, RunFolder
from nemo_rl_lite.tracking.verdict import History, verdict
from nemo_rl_lite.utils.terminal import say


def headline(names: Sequence[str], metrics: Mapping[str, float], section: str) -> str:
    return ", ".join(f"{name} {metrics[f'{section}/{name}']:.4f}" for name in names if f"{section}/{name}" in metrics)


def _describe_best(job: Job, history: History, best: int) -> str:
    config = job.config
    model_step = job.folder.record().get("model_step")
    text = describe_step(config, history, best)
    cost = config.ranking.cost
    if model_step in history and cost(history[model_step]) == cost(history[best]):
        return text + (", which model/ holds" if model_step == best else ", and model/ is as good")
    if best == 0:
        return f"{text}, before any training"
    kept = best_step(config, history, job.checkpoints.steps())
    command = shlex.join(["nemo-rl-lite", "export", str(job.folder.path), "--step", "best", "-o", "DIR"])
    if kept == best:
        return f"{text}, but model/ holds step {model_step}; `{command}` gives the best"
    text += f", which has no checkpoint; {config.algorithm}.early_stopping_patience would have kept it"
    if kept is not None and kept != model_step:
        text += f". `{command}` gives {describe_step(config, history, kept)}"
    return text


def summarize_run(job: Job, names: Sequence[str], seconds: float) -> None:
    """`names` are those of the algorithm's headline metrics."""
    history = job.folder.history()
    say(f"Finished {max(history)} steps in {seconds:.0f} s")
    for section in ("train", "validation"):
        lines = {step: headline(names, metrics, section) for step, metrics in history.items()}
        steps = [step for step, line in lines.items() if line]
        for step in dict.fromkeys(steps[:1] + steps[-1:]):
            say(f"  {section} at step {step}: {lines[step]}")
    best = best_step(job.config, history)
    if best is not None:
        say(f"  best: {_describe_best(job, history, best)}")
    _, sentence = verdict(all_findings(job.config, history, job.total_steps))
    say(f"  verdict: {sentence}")
    for label, name in (("metrics", METRICS), ("report", REPORT), ("model", "model")):
        say(f"  {label}: {job.folder.path / name}")


def _sweep_row(config: RunConfig, has_failed: bool) -> list[str]:
    folder = RunFolder(Path(config.output_dir or ""))
    history = folder.history()
    best = best_step(config, history)
    name = "train/loss" if best is None else config.ranking.metric_name or ""
    values = {step: metrics[name] for step, metrics in history.items() if name in metrics}
    last = f"{values[max(values)]:.4f}" if values else "-"
    level, sentence = verdict(all_findings(config, history, folder.record().get("total_steps")))
    outcome = "Failed." if has_failed else "" if level == "ok" else sentence
    best_cells = ["-", "-"] if best is None else [f"{values[best]:.4f}", str(best)]
    return [folder.path.name, config.logger.wandb.name or "", name, *best_cells, last, outcome]


def summarize_sweep(configs: Sequence[RunConfig], failed: Sequence[RunConfig]) -> None:
    """Prints a table of each run's best and last value."""
    rows = [["run", "name", "metric", "best", "at step", "last", ""]]
    rows += [_sweep_row(config, config in failed) for config in configs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    sweep = Path(configs[0].output_dir or "").parent
    say(f"To compare their curves: {shlex.join(['nemo-rl-lite', 'report', str(sweep)])}")
