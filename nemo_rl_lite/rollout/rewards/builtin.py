"""The built-in rewards. Each gives 1 or 0."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

# What follows the last of these is the answer: GSM8K's marker, R1's tags, and a line such as "Answer: 4" or "A: 4".
_FINAL = re.compile(
    r"^####(?=[ \t]*\S+[ \t]*$)|<answer>|^[ \t*]*(?:final answer|answer|a)\**:", re.IGNORECASE | re.MULTILINE
)
_SIGNS = {"\N{MINUS SIGN}": "-", r"-\$(?=\d)": "-", r"(\A\s*|[a-z]{2} )\+(?=\d)": r"\1"}  # which math-verify misreads


def _final_answer(text: str) -> str:
    if not (marks := list(_FINAL.finditer(text))):
        return text
    rest = text[marks[-1].end() :].partition("</answer>")[0].strip()
    line = rest.partition("\n")[0]
    return line if len(line.split()) <= 3 and re.search(r"\d", line) else rest  # a longer line only begins the answer


def _parse(text: str) -> list[Any]:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off; ours is on
    for sign, plain in _SIGNS.items():
        text = re.sub(sign, plain, text)
    return math_verify.parse(text, parsing_timeout=None)


@functools.lru_cache(maxsize=4096)
def parse_gold(answer: str) -> list[Any]:
    """Empty if the answer holds no mathematics."""
    text = _final_answer(answer).strip()
    is_bare = not re.search(r"\$|\\boxed|\\\[|\\\(|(?<![\\a-z])[a-z]{2,}\s", text + " ", re.IGNORECASE)
    return [value for value in _parse(f"${text}$" if is_bare else text) if not isinstance(value, str)]


def math(completion: str, answer: str) -> float:
    import math_verify

    text = _final_answer(completion)
    if "\\boxed" in completion and "\\boxed" not in text:
        text = completion
    return float(math_verify.verify(parse_gold(answer), _parse(text), timeout_seconds=None))


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip())


def has_format(pattern: re.Pattern[str], completion: str) -> float:
    return float(pattern.fullmatch(completion) is not None)


COMPARING: dict[str, Callable[[str, str], float]] = {"math": math, "exact_match": exact_match}  # with a row's answer
