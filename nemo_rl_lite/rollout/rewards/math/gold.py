"""Finds the gold answers that are ambiguous or cannot be read, and reports them before training."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.rewards.math.answers import read_answer
from nemo_rl_lite.rollout.rewards.math.parsing import PLAIN_NUMBER, can_parse
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import excerpt
from nemo_rl_lite.utils.terminal import share_done, warn
from nemo_rl_lite.utils.time_limit import TIMED_OUT, call_within

UNREADABLE = "that the math reward cannot read as a number or a formula, and compares only as text"
UNMARKED = "with several candidates, of which the math reward takes the last; put the right one in \\boxed{}"
COMMA = "whose comma may be a decimal point, which the math reward reads as a list; write 2.5 or 2, 5"
GROUPS = "that may be a list, which the math reward reads as one number; write 100200300 or 100, 200, 300"
EITHER = "with 'or' between numbers, of which the math reward requires all"
LETTER = "whose letter may be a unit or a variable, and the math reward accepts either; write 5\\text{ m} or 5m"

_AMBIGUOUS_FORMS = {
    COMMA: re.compile(r"-?(?:\d+,\d\d?|0,\d+|\d{1,3}(?:\.\d{3})+,\d+)(?: ?\\?%| ?€| [a-z]+)?"),
    GROUPS: re.compile(r"[1-9]\d\d(?:,[1-9]\d\d){2,}"),
    EITHER: re.compile(r"[^=<>a-z]*\d[^=<>]*\bor\b[^=<>]*\d[^=<>]*"),
    LETTER: re.compile(r"-?[\d.]+ [mgshlLNJWKV]"),
}
_NAME = re.compile(r"\\(?:text\w*|mbox|mathrm) ?\{[^{}]*\}")  # words that are marked as such
_LISTED = 3
_PROGRESS_PERIOD = 256  # examples


def find_problem(answer: str) -> str | None:
    """Says why a gold answer is ambiguous or cannot be read, or returns None."""
    if PLAIN_NUMBER.fullmatch(answer):
        return None
    gold = read_answer(answer)
    formula = gold.found.formula.strip("$ ")
    if not (can_parse(gold.readings[0]) or _NAME.fullmatch(formula)):
        return UNREADABLE
    if gold.found.is_guess:
        return UNMARKED
    return next((problem for problem, form in _AMBIGUOUS_FORMS.items() if form.fullmatch(formula)), None)


def check_gold_answers(prompts: Sequence[Prompt], seconds: float, key: str) -> None:
    """Warns of each kind of problem, and raises if most answers cannot be read. Each has `seconds`."""
    problems: dict[str, str | None] = {}  # by answer, since most repeat
    examples: dict[str, list[str]] = defaultdict(list)  # by problem
    with share_done("Checking answers") as show:
        for index, prompt in enumerate(prompts):
            answer = prompt.answer or ""
            if answer not in problems and not PLAIN_NUMBER.fullmatch(answer):
                found = call_within(seconds, functools.partial(find_problem, answer))
                problems[answer] = UNREADABLE if found is TIMED_OUT else found
            problem = problems.get(answer)
            if problem:
                examples[problem].append(f"{prompt.place}: {excerpt(answer)}")
            if index % _PROGRESS_PERIOD == 0:
                show(index / len(prompts), f"{index} examples")

    unreadable = examples.get(UNREADABLE, [])
    if len(unreadable) > len(prompts) / 2:
        raise InputError(
            f"{unreadable[0]}: the math reward finds no number or formula in this answer, nor in most others; "
            f"{key} names other rewards, such as exact_match"
        )
    for problem, places in examples.items():
        listed = "".join(f"\n  {place}" for place in places[:_LISTED])
        warn(f"{len(places)} example(s) of {len(prompts)} have an answer {problem}. The first:{listed}")
