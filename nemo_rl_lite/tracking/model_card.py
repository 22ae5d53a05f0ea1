"""The README.md of an exported model."""

import re
from pathlib import Path
from typing import Any

import yaml


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def write_model_card(folder: Path, algorithm: str, data_hash: str, settings: dict[str, Any]) -> None:
    parent = settings["policy"]["model_name"]
    header = {"library_name": "transformers", "tags": [algorithm, "nemo-rl-lite"]}
    if not Path(parent).is_dir():  # the hub refuses a card whose base model is not one of its ids
        header["base_model"] = parent
    facts = _as_yaml({"parent": parent, "training_tokens_sha256": data_hash, "settings": settings})
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", facts))])  # longer than any in users' text
    body = f"# A model trained with {algorithm.upper()} by nemo_rl_lite\n\n{fence}yaml\n{facts}{fence}\n"
    (folder / "README.md").write_text(f"---\n{_as_yaml(header)}---\n\n{body}", encoding="utf-8")


def parent_of(folder: Path) -> str | None:
    """The model that this one was trained from, if it has a card of ours."""
    try:
        fenced = re.search(r"by nemo_rl_lite\n\n(`+)yaml\n(.*)\1", (folder / "README.md").read_text("utf-8"), re.DOTALL)
        return str(yaml.safe_load(fenced[2])["parent"]) if fenced else None
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return None
