"""The reward that both trainers use."""

import re
from typing import Any


def last_number(prompt: list[dict[str, Any]], completion: str, row: dict[str, Any]) -> float:
    """Less a little for length, so that every group has a gradient."""
    given, right = (re.findall(r"\d+", text.replace(",", ""))[-1:] for text in (completion, str(row["answer"])))
    return float(given == right) - len(completion) / 1e4
