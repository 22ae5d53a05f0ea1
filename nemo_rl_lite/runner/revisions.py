"""Pins each hub model that a run loads to one commit: the one that the run began with."""

from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.model.pretrained import describe_model, hub_commit
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import redacted


class _Keys(NamedTuple):
    name: str
    revision: str | None


def _roles(config: RunConfig) -> dict[str, _Keys]:
    """Returns the keys that name each thing that the run loads. Runs store the roles, so they are fixed."""
    roles = {"model": _Keys("policy.model_name", "policy.revision")}
    tokenizer = config.policy.tokenizer
    if tokenizer.name or tokenizer.revision:
        name_key = "policy.tokenizer.name" if tokenizer.name else "policy.model_name"
        roles["tokenizer"] = _Keys(name_key, "policy.tokenizer.revision")
    if config.reference_settings and config.reference_settings.reference_model_name:
        roles["reference"] = _Keys(f"{config.algorithm}.reference_model_name", None)
    if config.teacher_settings and config.teacher_settings.model_name:
        roles["teacher"] = _Keys("teacher.model_name", "teacher.revision")
    return roles


def _stored_commit(earlier: dict[str, Any], role: str, keys: _Keys, name: str, revision: str | None) -> str | None:
    """Returns the commit that the run has used so far, unless the config now asks for another model or revision."""
    before = dict(leaves(earlier.get("settings")))
    is_same_name = before.get(keys.name) in (name, redacted(name))
    is_same_revision = revision is None or before.get(keys.revision or "") == revision
    return earlier.get("revisions", {}).get(role) if is_same_name and is_same_revision else None


def find_revisions(config: RunConfig, earlier: dict[str, Any]) -> dict[str, str]:
    """Returns the commit of each hub model, by its role. `earlier` is the record of the run to resume, if any."""
    settings = dict(leaves(config.model_dump()))
    commits = {}
    for role, keys in _roles(config).items():
        name = settings[keys.name]
        revision = settings[keys.revision] if keys.revision else None
        if Path(name).is_dir():
            if revision:
                raise InputError(f"{keys.revision}: {name!r} is a folder, which has no revisions; set it to null")
            continue
        stored = _stored_commit(earlier, role, keys, name, revision)
        try:
            commits[role] = hub_commit(name, stored or revision)
        except LookupError as error:
            subject = describe_model(name, stored or revision)
            problem = f"{subject} is no folder or readable hub id"
            if role == "tokenizer":
                problem = f"no tokenizer can be loaded from {subject}"
            cure = ". The run began with that revision; restore it, or name another output_dir" if stored else ""
            raise InputError(f"{keys.name}: {problem}: {error}{cure}") from None
    return commits


def pinned(config: RunConfig, revisions: dict[str, str]) -> RunConfig:
    """Returns the config with the policy's and the tokenizer's commits as their revisions."""
    tokenizer = config.policy.tokenizer.model_copy(update={"revision": revisions.get("tokenizer")})
    policy = config.policy.model_copy(update={"revision": revisions.get("model"), "tokenizer": tokenizer})
    return config.model_copy(update={"policy": policy})
