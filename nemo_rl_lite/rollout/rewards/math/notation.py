"""Rewrites the many ways to write a formula as LaTeX that math-verify's parser reads correctly."""

import re
import unicodedata
from collections.abc import Callable

from nemo_rl_lite.rollout.rewards.math.words import FUNCTIONS, brace_groups

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r"\cup ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "÷": "/",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∞": r"\infty ",
        "∅": r"\emptyset ",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "⟨": "(",
        "⟩": ")",
    }
)
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_SCALE = "|".join(_POWERS_OF_TEN)


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    numerator = int(whole + fixed + repeated) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


_LAYOUT: list[_Rule] = [
    (r"(?<!\\)\\[\[\]()]|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}", " "),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed)(?![a-zA-Z])", ""),
    (r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol)\s*\{", r"\\text{"),
    (r"(?<=\d)(?:, ?\\!\s*|\{,\}|\\,|\\ |~|'|(?<![_^]\d)_(?=000))(?=\d{3}(?!\d))", ""),  # thousands
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~|\s", " "),
    (r"\\text\{\s*\}", " "),
    (r"\\\\\s*&?\s*=|&\s*=", "="),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\text\{\s*(\\?%|per ?cent|and|or|" + _SCALE + r")\s*\}", r" \1 "),
    (rf"\\text\{{\s*({_SCALE}|or) ", r" \1 \\text{"),
    (r"\\%|\bper ?cent\b", "%"),
    (r"[ ,(]*\b(?:and|or)\b(?: maybe| perhaps| possibly| about)?(?![^{}]*(?<!\\)\})", ", "),
    (r"\b(?:negative|minus) (?=\d)", "-"),
    (r"(?i)\binfinity\b|(?<!\\)\binf\b", r"\\infty"),
    (r" +", " "),
]
_NUMBERS: list[_Rule] = [
    (r"(?<![\d.^_])(?<!frac )[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"(?<![\d.])[1-9]\d{0,2}(?:\.\d{3}){2,}(?![\d.])", lambda match: match[0].replace(".", "")),
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{?(\d+)\}?", _repeating_decimal),
    (r"(?<=\d)\.(?!\d)", ""),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<![\d.^_])(\d+(?:\.\d+)?)[eE]([-+]?)0*(\d+)", r"{\1\\times 10^{\2\3}}"),
    (rf"(?<=\d) ?({_SCALE})\b", lambda match: rf"\times 10^{{{_POWERS_OF_TEN[match[1]]}}}"),
    (r"(?<![\d.^_/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # a mixed number
    (r"(?<=\d) ?x ?(?=10\^)|(?<=\d) x (?=\d)", r"\\times "),
]
_OPERATORS: list[_Rule] = [
    (r"\^ ?([-+][\d.]+|[-+][a-zA-Z])", r"^{\1}"),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])(?![^{{}}]*[a-z]{{3}} )", r"\\\1"),
    (r"^\\\{ ?[a-z] ?(?:\||\\mid|:)([^,]*)\\\}$", r"\1"),  # a set, by the inequality that defines it
    (r"\\sqrt +(\d{2,})", r"\\sqrt{\1}"),
    (r"\\frac ?(\d|\\[a-z]+(?![a-z{])) ?(?=[\d{\\a-z])", r"\\frac{\1}"),
    (r"\\gamma(?![a-z(])", r"\\text{gamma}"),  # the parser knows only the function
    (r"(?<![\\a-zA-Z])([Ee])(?=_)", r"\\text{\1}"),  # and these only as constants
    (r"\\(odot|oplus|star|hbar)(?![a-z])", r"\\text{\1}"),  # and these not at all
    (r"(?<=[a-zA-Z])(?:'+|\^\{?(?:\\prime ?)+\}?)", lambda match: f"_{{{'p' * len(re.findall(_PRIME, match[0]))}}}"),
    # The parser takes any number after an integer for a mixed number's fraction, and so reads 2(3) as 5.
    (r"(?<![\w^.\\])(\d+) ?(?=\(|\{|\\binom|\\lfloor|\\lceil|\\gcd)", r"\1\\cdot "),
    (r"\) ?(?=[(\d]|\\frac)", r")\\cdot "),
    (r",", ", "),  # or the parser joins "54,108" in a list
]
_PRIME = r"'|prime"
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)*,0\d(?:,\d\d)*,\d{3}")  # the second is India's


def _apply(rules: list[_Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _without_unicode(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻]+", lambda match: f"^{{{match[0]}}}", text)
    text = re.sub(r"[¼-¾\u2150-\u215e]", lambda match: f" {match[0]}", text)
    return unicodedata.normalize("NFKC", text).translate(_SIGNS)


def _without_thousands(text: str) -> str:
    """Removes the commas from numbers such as 1,234. Within brackets, a comma separates items."""

    def join(digits: re.Match[str]) -> str:
        before = text[: digits.start()]
        depth = len(re.findall(r"[(\[]|\\\{", before)) - len(re.findall(r"[)\]]|\\\}", before))
        is_item = depth > 0 and ", " not in text and not re.search(r",0\d", digits[0])
        return digits[0].replace(",", "") if _GROUPED.fullmatch(digits[0]) and not is_item else digits[0]

    return re.sub(r"(?<![\d.])\d+(?:,\d+)+", join, text)


def _with_braces(text: str) -> str:
    """Rewrites sqrt(...) and ^(...) with braces."""
    characters = list(text)
    opened = []
    for bracket in re.finditer(r"(sqrt|\^)? ?\(|\)", text):
        if bracket[0] != ")":
            opened.append(bracket)
        elif opened:
            opening = opened.pop()
            if opening[1]:
                characters[opening.end() - 1] = "{"
                characters[bracket.start()] = "}"
    return "".join(characters)


def without_text_commands(text: str) -> str:
    """Replaces each \\text{...} with its content, except in a subscript."""
    ends = brace_groups(text)
    for command in reversed(list(re.finditer(r"(?<!_)(?<!_\{)\\text\{", text))):
        end = ends.get(command.end() - 1)
        if end:
            blank = " " * len(command[0])  # so that the other positions hold
            text = f"{text[: command.start()]}{blank}{text[command.end() : end - 1]} {text[end:]}"
    return re.sub(" +", " ", text).strip()


def tidy(formula: str) -> str:
    """Removes delimiters, layout and separators, and spells numbers one way. Units stay."""
    text = _without_unicode(formula)
    if re.search(r"(?<!\\)\$(?!\d)", text):  # otherwise each is a currency sign
        text = re.sub(r"(?<!\\)\$", " ", text)
    text = _apply(_LAYOUT, text)
    text = re.sub(r"(?<![ap]\.m)[ .,;]+$", "", text)
    if text.count(")") + text.count("]") > text.count("(") + text.count("["):  # as in "4 (or 5)"
        text = text.removesuffix(")")
    if re.fullmatch(r"\\text\{[^{}]*\}", text):
        text = _apply(_LAYOUT, without_text_commands(text)).removesuffix(".")
    number_words = _NUMBER_WORDS.split()
    if text.lower() in number_words:
        return str(number_words.index(text.lower()))
    return _apply(_NUMBERS, _without_thousands(text))


def as_latex(formula: str) -> str:
    """Rewrites the operators of a tidy formula without a unit."""
    text = _with_braces(without_text_commands(formula).replace("**", "^"))
    return _apply(_OPERATORS, text)
