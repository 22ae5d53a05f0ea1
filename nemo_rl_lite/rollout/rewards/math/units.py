"""Separates a formula from its unit. Units are compared by name, and never converted."""

import re

from nemo_rl_lite.rollout.rewards.math.words import find_words

PERCENT = "%"

# Each unit's name, and its other spellings in the singular.
_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "nm": "nanometer nanometre",
    "inch": "inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram gm",
    "kg": "kilogram kilo",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "day": "",
    "week": "",
    "month": "",
    "yr": "year",
    "deg": "degree",
    "rad": "radian",
    "usd": "dollar",
    "eur": "euro",
    "cent": "",
    "unit": "",
    "a.m.": "a.m am",
    "p.m.": "p.m pm",
}
_NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}
# These are dropped but not compared, since they have too many spellings.
_OTHERS = "mph kph kmh sq cc hz khz mhz ghz kw kwh kj ev kev mev pa kpa mol kb mb gb tb st nd rd th"
_LETTERS = "mgshlLNJWKV"  # each may as well be a variable

_LONG_SPELLINGS = sorted((name for name in [*_NAMES, *_OTHERS.split()] if len(name) > 1), key=len, reverse=True)
UNIT = rf"(?i:{'|'.join(map(re.escape, _LONG_SPELLINGS))})s?(?![a-zA-Z])"
"""Matches a unit of two letters or more."""

_CURRENCIES = {"$": "usd", "€": "eur", "£": "lb", "¥": "yen", "₹": "inr", "¢": "cent"}
_CURRENCY = re.compile(r"\\?[$€£¥₹¢]")
_DEGREE = r"\s*(?:\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree|°)"
_POWER = r"(?:\^\{?-?\d\}?)?"
_TEXT = r"\\text\{(?!\s*[ie]\s*\})[^\d{}]*(?:\^\{?-?\d\}?[^\d{}]*)*\}"  # i and e are constants
_NEXT_UNIT = rf"(?:\s*+(?:/|\\cdot)?\s*+(?:{_TEXT}|[a-zA-Z]++\.?){_POWER})*"
_AFTER_VALUE = r"(?:(?<=[\d})\]!])|(?<=\\pi))"
_FIRST_UNIT = rf"(?:{_TEXT}|(?:square |cubic |per |/ ?(?=[a-z]{{3}}))?{UNIT})"
_AT_END = r"\s*(?=$|,|\)$)"
_SURE_UNIT = re.compile(rf"(?:{_AFTER_VALUE}\s*{_FIRST_UNIT}|(?<=[a-z]) {_TEXT}){_POWER}{_NEXT_UNIT}{_AT_END}")
_NOUNS = re.compile(r"(?<=[\d})\]i])\s*((?:(?<!\\p)[^\W\d_]+(?![^\W\d_])[\s/-]*)+)$")
_LETTER_UNIT = re.compile(rf"([^a-zA-Z]*\d) +((?:[{_LETTERS}]|[A-Z]{{2,}}s){_POWER}(?:/[a-z]{_POWER})?)")
_BASE = re.compile(r"(-?[\d.]+)\s*_\{?(\d+)\}?")
_QUALIFIER = re.compile(r"\b(?:not|than|least|most|squared|cubed|factorial|root|pi|half|\w+ths|thirds?|quarters? of)\b")


def _name(unit: str) -> str:
    """Returns a unit's name, or "" for a compound unit or a noun."""
    spelling = re.sub(r"\\text|[{}\s]", "", unit).lower()
    spelling = re.sub(r"^(?:square|sq\.?)(.+)", r"\1^2", spelling)
    spelling = re.sub(r"^cubic(.+)", r"\1^3", spelling)
    base, _, power = spelling.partition("^")
    if power:
        name = _name(base)
        return f"{name}^{power}" if name and power.isdigit() else ""
    for form in (spelling, spelling.rstrip(".")):
        if form in _NAMES:
            return _NAMES[form]
    singular = spelling.rstrip(".").removesuffix("s")
    return _NAMES.get(singular, "") if len(singular) > 1 else ""


def _without_words(formula: str) -> tuple[str, list[str]]:
    """Removes the units after each item of a list, and any nouns after the last."""
    units = []
    in_brackets = re.fullmatch(r"(.*\d) \(([a-zA-Z -]+)\)", formula)  # as in "7 (meters)"
    if in_brackets and (find_words(in_brackets[2]) or re.fullmatch(UNIT, in_brackets[2])):
        formula = f"{in_brackets[1]} {in_brackets[2]}"

    def remove(unit: re.Match[str]) -> str:
        is_variables = re.fullmatch(r"[a-z]{2}", unit[0]) and re.search(r"[a-zA-Z].*[+=-]", formula[: unit.start()])
        if is_variables or (_QUALIFIER.search(unit[0]) and not re.search(UNIT, unit[0])):
            return unit[0]
        units.append(_name(unit[0]))
        return ""

    formula = _SURE_UNIT.sub(remove, formula)
    nouns = _NOUNS.search(formula)
    if nouns and not _QUALIFIER.search(nouns[1]):
        words = find_words(formula)
        if words and words[0].start() >= nouns.start(1):
            formula = formula[: words[0].start()]
    return formula.strip(), units


def is_arithmetic(formula: str) -> bool:
    """Whether a formula holds only numbers, operators and units, as "2 hours + 3 hours" does."""
    rest = re.sub(rf"{_TEXT}|(?<![a-zA-Z]){UNIT}|\\(?:times|cdot|div|frac)| x |\bper\b", "", formula)
    return re.search(r"\d", rest) is not None and re.search(r"[^\W\d]|[<>]", rest) is None


def split_unit(formula: str) -> tuple[list[str], str]:
    """Returns a formula's readings without its unit, the likeliest first, and the unit's name if it is known."""
    formula = re.sub(r"\^\{?\\text\{(?:st|nd|rd|th)\}\}?", "", formula)  # an ordinal
    units = [_CURRENCIES[sign[-1]] for sign in _CURRENCY.findall(formula)]
    formula = _CURRENCY.sub("", formula)
    formula = re.sub(rf"(\\(?:sin|cos|tan|cot|sec|csc)) *\(?([\d.]+){_DEGREE}\)?", r"\1(\\frac{\2\\pi}{180})", formula)
    formula, degrees = re.subn(rf"{_DEGREE}(?:\s*(?:[CF]\b|\\text\{{\s*[CF]\}}))?", "", formula)
    if degrees:
        units.append("deg")
    formula, named = _without_words(formula)
    unit = next(filter(None, [*units, *named]), "")

    if PERCENT in formula:
        hundredths = re.sub(r"(?<![^,(])\s*([^,(%]+)%", r"\\frac{\1}{100}", formula)
        if re.search(r"%\s*[^\s,)\]]", formula):  # within a calculation, it has only one meaning
            return [re.sub(r"([\d.]+)\s*%", r"(\\frac{\1}{100})", formula)], ""
        return [formula.replace(PERCENT, ""), hundredths], PERCENT
    in_base = _BASE.fullmatch(formula)
    if in_base:
        return [in_base[1]], f"base {in_base[2]}"
    with_letter = _LETTER_UNIT.fullmatch(formula)
    if with_letter:
        return [with_letter[1], formula], _name(with_letter[2])
    return [formula], unit
