"""The reward that both trainers use."""

import re
from typing import Any


def _last_digits(text: str) -> str | None:
    numbers = re.findall(r"\d+", text.replace(",", ""))
    return numbers[-1] if numbers else None


def last_number(prompt: list[dict[str, Any]], completion: str, row: dict[str, Any]) -> float:
    """Gives 1 if the last number is the answer's, minus a small length penalty so that every group has a gradient."""
    is_correct = _last_digits(completion) == _last_digits(str(row["answer"]))
    return float(is_correct) - len(completion) / 1e4
