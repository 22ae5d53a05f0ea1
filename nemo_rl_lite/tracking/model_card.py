"""Writes and reads the model card: the README.md of an exported model."""

import re
from pathlib import Path
from typing import Any

import yaml

# The end of the heading, then the fenced facts. Cards that earlier versions wrote must match too.
_FACTS = re.compile(r"by nemo_rl_lite\n\n(?P<fence>`+)yaml\n(?P<facts>.*)(?P=fence)", re.DOTALL)


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _fence_for(text: str) -> str:
    """Returns a Markdown code fence that is longer than any run of backticks in the text."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    return "`" * max(3, longest + 1)


def write_model_card(folder: Path, record: dict[str, Any], step: int) -> None:
    """Writes a card with the hub's metadata and, from a run's record, the parent, the data's hash and the settings."""
    identity = record["identity"]
    algorithm = identity["algorithm"]
    parent = record["settings"]["policy"]["model_name"]
    metadata = {"library_name": "transformers", "tags": [algorithm, "nemo-rl-lite"]}
    if identity["model"] == parent:  # a folder is known by a hash; the hub refuses a base that is not one of its ids
        metadata["base_model"] = parent
    facts = {
        "parent": parent,
        "parent_revision": record.get("revisions", {}).get("model"),
        "step": step,
        "training_tokens_sha256": identity["training data"],
        "working_dir": record.get("working_dir"),
        "settings": record["settings"],
    }
    text = _as_yaml({name: fact for name, fact in facts.items() if fact is not None})
    fence = _fence_for(text)
    card = (
        f"---\n{_as_yaml(metadata)}---\n\n"
        f"# A model trained with {algorithm.upper()} by nemo_rl_lite\n\n"
        f"{fence}yaml\n{text}{fence}\n"
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def read_model_card(folder: Path) -> dict[str, Any]:
    """Returns the facts in a model's card, or nothing if it has no card of ours."""
    try:
        match = _FACTS.search((folder / "README.md").read_text("utf-8"))
        facts = yaml.safe_load(match["facts"]) if match else {}
        return facts if isinstance(facts["settings"]["policy"], dict) else {}
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return {}
