"""Parses LaTeX with math-verify's parser, which is called directly to keep letters' case and trailing variables."""

import functools
import re
from fractions import Fraction
from typing import Any

from nemo_rl_lite.rollout.rewards.math.words import find_words, mask_braces

Value = Any  # a SymPy expression, relation, set, tuple or matrix

PLAIN_NUMBER = re.compile(r"[-+]?[0-9]{1,300}(?:\.[0-9]{1,300})?")
# The parser would add "2 3", divide "1:2:3", subtract a date, and commute the digits of "1A5_{16}".
_MISREAD = re.compile(
    r"^\d{4}-\d\d-\d\d$|(?<![\w^.])(?<!\\sqrt )(?<!\\frac )[\d.]+ \d|:[^,]*:|\d[A-F][\dA-F]*_|[A-F]\d+_|\\[lc]?dots"
)


def _without_names(latex: str) -> str:
    """Keeps only the right side of a chain of equations, or of each that names its value, as "Area = 5" does."""
    if latex.count("=") > 1 and "," not in latex:
        return latex.rpartition("=")[2].strip()
    return re.sub(r"(?:^|(?<=,))[^=,+<>-]+=", "", latex).strip()


def _parse_exactly(latex: str) -> Value | None:
    import sympy
    from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig

    if PLAIN_NUMBER.fullmatch(latex):
        return sympy.Rational(Fraction(latex))
    if not latex or _MISREAD.search(latex) or find_words(mask_braces(latex)):
        return None
    # A decimal becomes a fraction, since a float would lose digits. The exponent keeps it from forming a mixed number.
    latex = re.sub(r"(\d+)\.(\d+)", lambda match: rf"{{{match[1]}{match[2]}\cdot 10^{{-{len(match[2])}}}}}", latex)
    try:
        latex = normalize_latex(latex, NormalizationConfig(malformed_operators=True, boxed="none"))
        config = ConversionConfig(lowercase_symbols=False)
        value = latex2sympy(latex, is_real=True, normalization_config=None, conversion_config=config)
    except Exception:  # the parser raises plain Exceptions
        return None
    if not isinstance(value, sympy.Basic | sympy.MatrixBase) or value.has(sympy.nan, sympy.zoo):
        return None
    return value


@functools.lru_cache(maxsize=16384)
def parse(latex: str) -> Value | None:
    """Returns a formula's value, or None if it cannot be read."""
    value = _parse_exactly(latex)
    if value is None and "=" in latex:
        return _parse_exactly(_without_names(latex))
    return value


def can_parse(latex: str) -> bool:
    """Whether `parse` reads a formula. Formulas that differ only in their numbers share one parse."""
    if PLAIN_NUMBER.fullmatch(latex):
        return True
    shape = re.sub(r"(?<![\d.])(?<!\\frac)(?<!\\frac )(?<!\})(?<!\\log_)[1-9]\d*", "2", latex)
    return parse(shape) is not None or parse(latex) is not None
