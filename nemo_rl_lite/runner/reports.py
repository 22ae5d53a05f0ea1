"""Finds stored runs and their configs, for a report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config.schema import AlgorithmSettings, ReferenceSettings, RunConfig
from nemo_rl_lite.config.typed import annotation_of, is_section, needs_quotes
from nemo_rl_lite.config.validate import validate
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


def _stand_in_schema(name: str, settings: dict[str, Any]) -> type[RunConfig]:
    """Makes a schema for an algorithm that another program registered. Its own keys are taken as they are."""
    base = ReferenceSettings if "reference_model_name" in settings[name] else AlgorithmSettings
    section = type("Section", (base,), {"model_config": ConfigDict(extra="allow")})
    sections: dict[str, Any] = {name: (section, section())}
    schema = create_model("Config", __base__=RunConfig, **sections)
    schema.algorithm = name
    return schema


def _without_redacted(settings: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Drops each number or fixed choice that was redacted, since its type does not allow the mark."""
    kept = {}
    for key, value in settings.items():
        annotation = annotation_of(schema, key)
        if is_section(annotation) and isinstance(value, dict):
            kept[key] = _without_redacted(value, annotation)
        elif "<secret" not in str(value) or needs_quotes(annotation, str(value)):
            kept[key] = value
    return kept


def stored_config(folder: RunFolder) -> RunConfig:
    record = folder.record()
    try:
        name = record["identity"]["algorithm"]
        schema = SCHEMAS.get(name) or _stand_in_schema(name, record["settings"])
        return validate(schema, _without_redacted(record["settings"], schema))
    except (InputError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{folder.path / RECORD} holds no settings that this version knows: {error}") from None


def write_report(runs: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] = REPORT) -> Path:
    """Writes one page that compares the runs in these folders. It may replace an earlier report, but no other file."""
    paths = _find_runs([Path(run).expanduser() for run in runs])
    if not paths:
        raise InputError("a report needs a run's folder")
    above = Path(os.path.commonpath([path.parent for path in paths]))
    reported = []
    for path in paths:
        folder = RunFolder(path)
        reported.append(ReportedRun(str(path.relative_to(above)), folder, stored_config(folder)))
    page = Path(output).expanduser().absolute()
    write_page(reported, page)
    return page
