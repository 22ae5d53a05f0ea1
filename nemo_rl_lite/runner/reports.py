"""Finds stored runs, for a report."""

import os
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_lite.runner.stored import stored_config
from nemo_rl_lite.tracking.report import ReportedRun, write_page
from nemo_rl_lite.tracking.run_folder import RECORD, REPORT, RunFolder
from nemo_rl_lite.utils.errors import InputError


def _find_runs(paths: Sequence[Path]) -> list[Path]:
    """Returns the runs' folders. A folder of runs, such as a sweep's, stands for all of them."""
    folders = []
    for path in paths:
        records = list(path.glob(RECORD)) or list(path.glob(f"*/{RECORD}"))
        if not records:
            reason = f"it has no {RECORD}" if path.is_dir() else "no such folder"
            raise InputError(f"{path} is no run's output_dir: {reason}")
        found = [record.parent.resolve() for record in records]
        folders += sorted(found, key=lambda run: (len(run.name), run.name))  # 2 before 10
    return list(dict.fromkeys(folders))


def write_report(runs: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] = REPORT) -> Path:
    """Writes one page that compares the runs in these folders. It may replace an earlier report, but no other file."""
    paths = _find_runs([Path(run).expanduser() for run in runs])
    if not paths:
        raise InputError("a report needs a run's folder")
    above = Path(os.path.commonpath([path.parent for path in paths]))
    reported = []
    for path in paths:
        folder = RunFolder(path)
        config = stored_config(folder.record(), path / RECORD)
        name = str(path.relative_to(above))
        if path.name.isdigit() and config.logger.wandb.name:  # a sweep's number says nothing
            name += f" ({config.logger.wandb.name})"
        reported.append(ReportedRun(name, folder, config))
    page = Path(output).expanduser().absolute()
    write_page(reported, page)
    return page
