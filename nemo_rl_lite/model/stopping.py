"""Reads and writes the tokens at which a model's generation config stops sampling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig


def _as_list(ids: Any) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def configured_stop_ids(name: str, revision: str | None, config: PreTrainedConfig) -> list[int]:
    """Returns the EOS ids of a model's generation_config.json, or of its config if it has no such file."""
    try:
        return _as_list(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    except OSError:
        return _as_list(getattr(config.get_text_config(), "eos_token_id", None))


def list_terminators(folder: Path, terminator_ids: Sequence[int]) -> None:
    """Adds the terminators that were trained to an exported model's EOS ids, so that `generate` stops at them."""
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    listed = _as_list(settings.get("eos_token_id"))
    missing = [token for token in terminator_ids if token not in listed]
    if missing:
        settings["eos_token_id"] = listed + missing
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
