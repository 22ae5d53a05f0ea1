"""Makes the settings in a run's record or a model's card usable again, from any folder."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_rl_lite.utils.redaction import MARK

# The endings of the keys that may hold a path, and the names of those that hold `file.py:function` or `model:FOLDER`.
_PATH_KEYS = ("model_name", "adapter", "_template", "data_path", "dataset_name", "cache_dir", "tokenizer.name")
_FUNCTION_KEYS = ("loss", "rewards", "tools", "agent", "environment")


def _located(path: str, starts: Sequence[Path]) -> str:
    """Returns a path as it was meant, or text that names no file, such as a hub id, as it is."""
    for start in starts:
        if os.path.exists(start / path) or next(glob.iglob(path, root_dir=start, recursive=True), None):
            return str(start / path)
    return path


def _located_function(text: str, starts: Sequence[Path]) -> str:
    if text.startswith("model:"):
        return "model:" + _located(text.removeprefix("model:"), starts)
    file, colon, name = text.rpartition(":")
    return f"{_located(file, starts)}:{name}" if colon else text


def _usable(value: Any, key: str, starts: Sequence[Path]) -> Any:
    if isinstance(value, dict):
        return {name: _usable(inner, f"{key}.{name}", starts) for name, inner in value.items()}
    if isinstance(value, list):
        return [_usable(item, key, starts) for item in value]
    if not isinstance(value, str):
        return value
    text = MARK.sub(lambda mark: os.environ.get(mark[1], mark[0]), value)
    name = key.rpartition(".")[2]
    if name in _FUNCTION_KEYS:
        return _located_function(text, starts)
    return _located(text, starts) if key.endswith(_PATH_KEYS) else text


def usable_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's or a card's settings, with absolute paths and with secrets taken from the environment."""
    settings = stored["settings"]
    # An earlier version did not store where it ran. That was most likely above the output_dir.
    above = Path(settings.get("output_dir") or "").parents
    starts = [Path(stored["working_dir"])] if "working_dir" in stored else list(above)
    return _usable(settings, "", starts)
