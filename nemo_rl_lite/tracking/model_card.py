"""Writes and reads the model card: the README.md of an exported model."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

# The end of the heading, then the fenced facts. Cards that earlier versions wrote must match too.
_FACTS = re.compile(r"by nemo_rl_lite\n\n(?P<fence>`+)yaml\n(?P<facts>.*)(?P=fence)", re.DOTALL)


class Parent(NamedTuple):
    name: str
    revision: str | None  # its commit, if it is a hub model


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _fence_for(text: str) -> str:
    """Returns a Markdown code fence that is longer than any run of backticks in the text."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    return "`" * max(3, longest + 1)


def write_model_card(
    folder: Path, algorithm: str, data_hash: str, settings: dict[str, Any], revision: str | None
) -> None:
    """Writes a card with the hub's metadata, the parent model, the training data's hash and the settings."""
    parent = settings["policy"]["model_name"]
    metadata = {"library_name": "transformers", "tags": [algorithm, "nemo-rl-lite"]}
    if not Path(parent).is_dir():  # the hub refuses a card whose base model is not one of its ids
        metadata["base_model"] = parent
    pinned = {"parent_revision": revision} if revision else {}
    facts = _as_yaml({"parent": parent, **pinned, "training_tokens_sha256": data_hash, "settings": settings})
    fence = _fence_for(facts)
    card = (
        f"---\n{_as_yaml(metadata)}---\n\n"
        f"# A model trained with {algorithm.upper()} by nemo_rl_lite\n\n"
        f"{fence}yaml\n{facts}{fence}\n"
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def parent_of(folder: Path) -> Parent | None:
    """Returns the model that this one was trained from, or None if it has no card of ours."""
    try:
        card = (folder / "README.md").read_text("utf-8")
        match = _FACTS.search(card)
        if not match:
            return None
        facts = yaml.safe_load(match["facts"])
        return Parent(str(facts["parent"]), facts.get("parent_revision"))
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return None
