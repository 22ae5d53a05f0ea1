"""Defines the built-in rewards. Each returns 1 or 0."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

# The answer follows the last of these.
_ANSWER_MARKER = re.compile(
    r"^####(?=[ \t]*\S+[ \t]*$)"  # GSM8K's marker
    r"|<answer>"  # R1's tag
    r"|^[ \t*]*(?:final answer|answer|a)\**:",  # a line such as "Answer: 4" or "A: 4"
    re.IGNORECASE | re.MULTILINE,
)
_DELIMITER_OR_WORD = re.compile(r"\$|\\boxed|\\\[|\\\(|(?<![\\a-z])[a-z]{2,}\s", re.IGNORECASE)
# Signs that math-verify misreads, and their replacements.
_SIGNS = {
    "\N{MINUS SIGN}": "-",
    r"-\$(?=\d)": "-",
    r"(\A\s*|[a-z]{2} )\+(?=\d)": r"\1",
}


def _final_answer(text: str) -> str:
    """Returns what follows the last answer marker, or the whole text if it has none."""
    markers = list(_ANSWER_MARKER.finditer(text))
    if not markers:
        return text
    after_marker = text[markers[-1].end() :]
    answer = after_marker.partition("</answer>")[0].strip()
    first_line = answer.partition("\n")[0]
    if len(first_line.split()) <= 3 and re.search(r"\d", first_line):  # a longer line only begins the answer
        return first_line
    return answer


def _parse(text: str) -> list[Any]:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off; ours is on
    for sign, replacement in _SIGNS.items():
        text = re.sub(sign, replacement, text)
    return math_verify.parse(text, parsing_timeout=None)


@functools.lru_cache(maxsize=4096)
def parse_gold(answer: str) -> list[Any]:
    """Parses an example's answer for math-verify. The result is empty if the answer holds no mathematics."""
    text = _final_answer(answer).strip()
    if not _DELIMITER_OR_WORD.search(text + " "):  # a bare formula, which math-verify reads only between delimiters
        text = f"${text}$"
    return [value for value in _parse(text) if not isinstance(value, str)]


def math(completion: str, answer: str) -> float:
    """Returns 1 if the completion's final answer is mathematically equal to `answer`."""
    import math_verify

    text = _final_answer(completion)
    if "\\boxed" in completion and "\\boxed" not in text:  # a box outranks a marker
        text = completion
    return float(math_verify.verify(parse_gold(answer), _parse(text), timeout_seconds=None))


def exact_match(completion: str, answer: str) -> float:
    """Returns 1 if the completion equals `answer`, apart from surrounding whitespace."""
    return float(completion.strip() == answer.strip())


def has_format(pattern: re.Pattern[str], completion: str) -> float:
    """Returns 1 if the whole completion matches `pattern`."""
    return float(pattern.fullmatch(completion) is not None)


COMPARING: dict[str, Callable[[str, str], float]] = {"math": math, "exact_match": exact_match}
"""The rewards that compare a completion with its example's answer, by name."""
