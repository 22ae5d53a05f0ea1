"""Reads a reply and a gold answer by the same rules, and decides whether they agree."""

import functools
import re
from dataclasses import dataclass

from nemo_rl_lite.rollout.rewards.math.extraction import FinalAnswer, find_final_answer
from nemo_rl_lite.rollout.rewards.math.notation import as_latex, tidy, without_text_commands
from nemo_rl_lite.rollout.rewards.math.parsing import PLAIN_NUMBER, parse
from nemo_rl_lite.rollout.rewards.math.units import is_arithmetic, split_unit
from nemo_rl_lite.rollout.rewards.reasoning import after_reasoning

_CHOICE = re.compile(r"(?:\\text\{ ?)?\(?([A-E])\) ?\}? +(?![-+*/^=,(]\D|\\(?:cdot|times))(.+)")  # such as "(C) 12"
_MAX_CHARACTERS = 1000  # a longer formula could take minutes to read, and is compared as text
_CLOCK = re.compile(r"\d\d?:[0-5]\d")


@dataclass(frozen=True)
class Answer:
    found: FinalAnswer
    readings: list[str]  # as LaTeX, the likeliest first: 35% is 35 or 0.35
    unit: str


def _read_formula(found: FinalAnswer, formula: str) -> Answer:
    if len(formula) > _MAX_CHARACTERS:
        return Answer(found, [""], "")
    formula = tidy(formula)
    calculation, _, result = formula.rpartition("=")
    if is_arithmetic(calculation) and re.search(r"\d", result):
        formula = result.strip()
    choice = _CHOICE.fullmatch(formula)
    readings, unit = split_unit(choice[2] if choice else formula)
    if choice:
        readings.append(choice[1])
    return Answer(found, [as_latex(reading) for reading in readings], unit)


def read_answer(text: str) -> Answer:
    """Reads the final answer that follows a text's reasoning."""
    found = find_final_answer(after_reasoning(text))
    return _read_formula(found, found.formula or found.statement)


_read_gold = functools.lru_cache(maxsize=4096)(read_answer)


def _spelling(text: str) -> str:
    """Reduces an answer to what matters when it is compared as text."""
    if len(text) > _MAX_CHARACTERS:
        return "".join(text.split())
    text = without_text_commands(tidy(text))
    text = re.sub(r"[\s*\"`]|(?<!\d)\.|\.(?!\d)", "", text)
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", text)
    text = re.sub(r"^\(([^(),]*)\)$", r"\1", text).rstrip("!" if text[:1].isalpha() else "")
    return text.casefold() if re.fullmatch(r"[\w,:'-]*", text) else text


def _same_text(gold: Answer, reply: Answer) -> bool:
    wanted = _spelling(gold.found.formula or gold.found.statement)
    given = [reply.found.formula, reply.found.statement]
    return bool(wanted) and any(_spelling(text) == wanted for text in given)


def _same_value(gold: str, reply: str) -> bool:
    from nemo_rl_lite.rollout.rewards.math import comparison  # SymPy takes a second to import

    if _CLOCK.fullmatch(gold) and _CLOCK.fullmatch(reply):  # 4:30 is not 2:15
        return gold.lstrip("0") == reply.lstrip("0")
    gold_value = parse(gold)
    reply_value = parse(reply)
    if gold_value is None or reply_value is None:
        return False
    if comparison.values_equal(gold_value, reply_value, has_decimals="." in gold + reply):
        return True
    exact, _, rounded = reply.rpartition("=")[2].partition(r"\approx")
    rounded = rounded.strip()
    return (
        PLAIN_NUMBER.fullmatch(rounded) is not None
        and comparison.is_rounding(parse(exact), parse(rounded))
        and comparison.values_equal(gold_value, parse(rounded), has_decimals=True)
    )


def _agree(gold: Answer, reply: Answer) -> bool:
    if gold.unit and reply.unit and gold.unit != reply.unit:
        return False
    pairs = [(gold.readings[0], reply.readings[0])]
    if len(gold.readings) == 1 or len(reply.readings) == 1:  # otherwise 35% would equal 0.35%
        pairs = [(wanted, given) for wanted in gold.readings for given in reply.readings]
    return any(_same_value(wanted, given) for wanted, given in pairs)


def is_right(completion: str, answer: str) -> bool:
    """Whether a completion's final answer is the gold `answer`. One that is no formula is compared as text."""
    gold = _read_gold(answer)
    reply = read_answer(completion)
    is_text = parse(gold.readings[0]) is None or re.fullmatch(r"\(?[a-zA-Z]\)?", gold.readings[0])
    if is_text and _same_text(gold, reply):
        return True
    if _agree(gold, reply):
        return True
    formula = reply.found.formula
    may_exclaim = formula.endswith("!") and not reply.found.is_boxed  # as in "It is 18!"
    return may_exclaim and _agree(gold, _read_formula(reply.found, formula.rstrip("!")))
