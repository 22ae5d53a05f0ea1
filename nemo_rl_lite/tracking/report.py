"""Writes one HTML page on one run or several. It holds no script, loads nothing, and escapes every value."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.tracking import charts
from nemo_rl_lite.tracking.best import best_step, describe_step
from nemo_rl_lite.tracking.learning import all_findings
from nemo_rl_lite.tracking.panels import SECTIONS
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.tracking.verdict import Finding, History, Level, verdict
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.files import write_atomically
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import visible

SAMPLES_A_STEP = 8
_SIGNATURE = b'<meta name="generator" content="nemo-rl-lite">'
_NAMING = ("output_dir", "logger.wandb.name")
_HEADLINE = [
    "train/loss",
    "validation/loss",
    "train/reward",
    "validation/reward",
    "validation/accuracy",
    "timing/train/total_step_time",
    "performance/tokens_per_sec",
    "performance/peak_memory_mib",
]


@dataclass(frozen=True)
class _Run:
    name: str
    algorithm: str
    is_finished: bool
    settings: dict[str, Any]  # by dotted key
    history: History
    samples: dict[int, list[dict[str, Any]]]
    findings: list[Finding]
    best: str | None

    @property
    def verdict(self) -> tuple[Level, str]:
        return verdict(self.findings)

    def series(self, name: str) -> charts.Points:
        return [(step, metrics[name]) for step, metrics in self.history.items() if name in metrics]


class ReportedRun(NamedTuple):
    name: str
    folder: RunFolder
    config: RunConfig


def _read(run: ReportedRun) -> _Run:
    name, folder, config = run
    history = folder.history()
    steps = [step for step in history if step]
    shown_steps = {steps[0], steps[len(steps) // 2], steps[-1]} if steps else set()
    samples = {step: redacted(own[:SAMPLES_A_STEP]) for step, own in folder.samples(shown_steps).items()}
    record = folder.record()
    is_finished = record.get("exported_step") == max(history, default=0)
    settings = dict(leaves(redacted(config.model_dump(mode="json"))))
    for key, value in leaves(record.get("settings")):
        if "<secret" in str(value):  # the config may have a default in its place
            settings[key] = redacted(value)
    found = all_findings(config, history, record.get("total_steps") or record.get("exported_step"))
    best = best_step(config, history)
    described = None if best is None else describe_step(config, history, best)
    return _Run(name, config.algorithm, is_finished, settings, history, samples, found, described)


def _curves(runs: list[_Run], panel: tuple[str, ...]) -> list[charts.Curve]:
    """One run's curves differ in colour. With several runs, the colour is the run's and the dash the metric's."""
    curves = []
    for run_index, run in enumerate(runs):
        for metric_index, name in enumerate(panel):
            colour, dash = (run_index, metric_index) if len(runs) > 1 else (metric_index, 0)
            curves.append(charts.Curve(f"{run.name}: {name}", colour, dash, run.series(name)))
    return curves


def _charts(runs: list[_Run]) -> dict[str, list[tuple[tuple[str, ...], charts.Chart]]]:
    """Lays out each section's charts, with the names of their metrics."""
    names = dict.fromkeys(name for run in runs for metrics in run.history.values() for name in metrics)
    placed = {name for panels in SECTIONS.values() for panel in panels for name in panel}
    others = [(name,) for name in names if name not in placed and not name.startswith("precision/")]
    sections: dict[str, list[tuple[tuple[str, ...], charts.Chart]]] = {}
    for title, panels in (SECTIONS | {"Other metrics": others}).items():
        for panel in panels:
            logged = tuple(name for name in panel if name in names)
            chart = charts.lay_out(_curves(runs, logged))
            if chart:
                sections.setdefault(title, []).append((logged, chart))
    return sections


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["text"] = _as_text
    return environment.get_template("report.html.jinja")


def _render(runs: list[_Run]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_as_text(run.settings.get(key, "")) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if len(set(values)) > 1 and key not in _NAMING}
    last = {name: [run.series(name)[-1:] for run in runs] for name in _HEADLINE}
    return _template().render(
        runs=runs,
        last={name: values for name, values in last.items() if any(values)},
        sections=_charts(runs),
        settings=settings,
        differing=differing,
        frame=charts,
    )


def write_page(runs: Sequence[ReportedRun], path: Path) -> None:
    """Writes the report. It may replace an earlier one, but no other file."""
    try:
        page = _render([_read(run) for run in runs])
        if path.exists() and path.stat().st_size and _SIGNATURE not in path.read_bytes()[:1000]:
            raise InputError(f"{path} exists and is not one of our reports; name another output")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode())
    except OSError as error:
        raise InputError(f"no report can be written: {error.filename}: {error.strerror or summarize(error)}") from None
