"""Compares the settings and the users' code in two records of a run."""

import os
from typing import Any

from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.utils.redaction import MARK, redacted


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in leaves(settings) if value != {}}


def _is_same(before: Any, after: Any) -> bool:
    """Compares two stored values, of which only one may have been taken for a secret."""
    if before == after or redacted(before) == after:
        return True
    return isinstance(before, str) and MARK.sub(lambda mark: os.environ.get(mark[1], mark[0]), before) == after


def changed_settings(earlier: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    """Describes each setting that differs. A key that the earlier version lacked is taken to have had its default."""
    after = _values(now)
    before = {key: value for key, value in _values(defaults).items() if key in after}
    before |= _values(earlier)
    changes = {}
    for key in after | before:  # an entry of a mapping, such as data.columns, may be in only one
        was = before.get(key, "unset")
        value = after.get(key, "unset")
        if not _is_same(was, value):
            changes[key] = f"{key} {was} -> {value}"
    return changes


def edited_code(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describes the edits to source that both records name. Each one's key begins with that of its setting."""
    edits = {}
    for key, digests in now["code"].items():
        before = earlier.get("code", {}).get(key, {})
        names = [name for name, digest in digests.items() if before.get(name, digest) != digest]
        if names:
            edits[f"{key} source"] = f"{key}: {' and '.join(names)} {'has' if len(names) == 1 else 'have'} been edited"
    return edits
