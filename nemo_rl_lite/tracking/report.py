"""One HTML page on one run or several. It holds no script, loads nothing, and escapes every value."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.tracking import charts
from nemo_rl_lite.tracking.panels import SECTIONS
from nemo_rl_lite.tracking.run_folder import RECORD, REPORT, RunFolder
from nemo_rl_lite.tracking.verdict import Finding, History, Level, findings, verdict
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.files import write_atomically
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import visible

SAMPLES_A_STEP = 8
_SIGNATURE = b'<meta name="generator" content="nemo-rl-lite">'
_HEADLINE = ["train/loss", "validation/loss", "train/reward", "validation/reward", "validation/accuracy"]
_HEADLINE += ["timing/train/total_step_time", "performance/tokens_per_sec", "performance/peak_memory_mib"]


@dataclass(frozen=True)
class _Run:
    name: str
    algorithm: str
    is_finished: bool
    settings: dict[str, Any]  # by dotted key
    history: History
    samples: dict[int, list[dict[str, Any]]]
    findings: list[Finding]

    @property
    def verdict(self) -> tuple[Level, str]:
        return verdict(self.findings)

    def series(self, name: str) -> charts.Points:
        return [(step, metrics[name]) for step, metrics in self.history.items() if name in metrics]


def _read(folder: RunFolder, name: str) -> _Run:
    record, config, history = folder.record(), folder.config(), folder.history()
    steps = [step for step in history if step]
    samples = folder.samples(set(steps[:1] + steps[len(steps) // 2 :][:1] + steps[-1:]))
    samples = {step: redacted(own[:SAMPLES_A_STEP]) for step, own in samples.items()}
    is_finished = record.get("exported_step") == max(history, default=0)
    settings = dict(leaves(redacted(config.model_dump(mode="json"))))
    return _Run(name, config.algorithm, is_finished, settings, history, samples, findings(config, history))


def _find_runs(paths: Sequence[Path]) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    folders = []
    for path in paths:
        if not (records := [*path.glob(RECORD)] or [*path.glob(f"*/{RECORD}")]):
            raise InputError(
                f"{path} is no run's output_dir: " + (f"it has no {RECORD}" if path.is_dir() else "no such folder")
            )
        folders += sorted((record.parent.resolve() for record in records), key=lambda run: (len(run.name), run.name))
    return list(dict.fromkeys(folders))


def _charts(runs: list[_Run]) -> dict[str, list[tuple[tuple[str, ...], charts.Chart]]]:
    """One run's curves are told apart by colour. With several, the colour is the run's and the dash the metric's."""
    names = dict.fromkeys(name for run in runs for metrics in run.history.values() for name in metrics)
    placed = {name for panels in SECTIONS.values() for panel in panels for name in panel}
    others = [(name,) for name in names if name not in placed and not name.startswith("precision/")]
    sections: dict[str, list[tuple[tuple[str, ...], charts.Chart]]] = {}
    for title, panels in (SECTIONS | {"Other metrics": others}).items():
        for panel in (tuple(name for name in panel if name in names) for panel in panels):
            curves = [
                charts.Curve(f"{run.name}: {name}", *((number, place) if runs[1:] else (place, 0)), run.series(name))
                for number, run in enumerate(runs)
                for place, name in enumerate(panel)
            ]
            if chart := charts.lay_out(curves):
                sections.setdefault(title, []).append((panel, chart))
    return sections


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _render(runs: list[_Run]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_as_text(run.settings.get(key, "")) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if len(set(values)) > 1 and key != "output_dir"}
    last = {name: [run.series(name)[-1:] for run in runs] for name in _HEADLINE}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["text"] = _as_text
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        last={name: values for name, values in last.items() if any(values)},
        sections=_charts(runs),
        settings=settings,
        differing=differing,
        frame=charts,
    )


def write_report(runs: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] = REPORT) -> Path:
    """Compares the runs in these folders. `output` may replace an earlier report, but no other file."""
    folders, path = _find_runs([Path(run).expanduser() for run in runs]), Path(output).expanduser().absolute()
    if not folders:
        raise InputError("a report needs a run's folder")
    above = Path(os.path.commonpath([folder.parent for folder in folders]))
    try:
        page = _render([_read(RunFolder(folder), str(folder.relative_to(above))) for folder in folders])
        if path.exists() and path.stat().st_size and _SIGNATURE not in path.read_bytes()[:1000]:
            raise InputError(f"{path} exists and is not one of our reports; name another output")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode())
    except OSError as error:
        raise InputError(f"no report can be written: {error.filename}: {error.strerror or summarize(error)}") from None
    return path
