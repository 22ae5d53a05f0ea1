"""Compares two values. Numbers and collections are compared here, and algebra is left to math-verify.

math-verify rounds numbers to six decimals at any depth, so that it finds all small ones equal.
"""

import logging
from typing import Any

import math_verify
import sympy
from sympy.core.relational import Relational

from nemo_rl_lite.rollout.rewards.math.parsing import Value
from nemo_rl_lite.utils.compat.latex2sympy import written_order

# A decimal may be a rounding, to six places and to five significant digits.
_ABSOLUTE_TOLERANCE = sympy.Rational(5, 10**7)
_RELATIVE_TOLERANCE = sympy.Rational(1, 10**5)
_FLOAT_NOISE = sympy.Rational(1, 10**14)  # relative, as in 2.9999999999999996
_DIGITS = 60
_MAX_EXPONENT = 20_000  # and factorial

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off; ours is on


def _is_too_large(value: Value) -> bool:
    """Whether a value holds a power or a factorial that would take too long to evaluate."""
    for part in sympy.postorder_traversal(value):
        if isinstance(part, sympy.Pow | sympy.exp | sympy.factorial):
            size = part.args[-1]
            if size.is_number and abs(size.evalf()) > _MAX_EXPONENT:
                return True
    return False


def _numbers_equal(gold: Value, reply: Value, has_decimals: bool) -> bool:
    gold = gold.doit()
    reply = reply.doit()
    if gold == reply:
        return True
    if not (gold.is_finite and reply.is_finite) or (gold.is_Integer and reply.is_Integer):
        return False
    difference = abs((gold - reply).evalf(_DIGITS))
    size = max(abs(gold.evalf(_DIGITS)), abs(reply.evalf(_DIGITS)))
    if has_decimals and difference <= _FLOAT_NOISE * size:
        return True
    if has_decimals and not (gold.is_Integer or reply.is_Integer):
        return bool(difference <= _ABSOLUTE_TOLERANCE and difference < _RELATIVE_TOLERANCE * size)
    if gold.is_Rational and reply.is_Rational:
        return False
    return bool((gold - reply).equals(0))


def _sequence(value: Value) -> list[Value] | None:
    """Returns the items of a tuple, a vector or a list, in order."""
    if isinstance(value, sympy.Tuple | sympy.FiniteSet):
        return written_order(value)
    if isinstance(value, sympy.Interval) and value.is_open:  # the parser reads the pair (1, 2) so
        return [value.start, value.end]
    if isinstance(value, sympy.MatrixBase) and 1 in value.shape:
        return list(value)
    return None


def _is_equation(value: Value) -> bool:
    parts = value.args if isinstance(value, sympy.And) else [value]
    return all(isinstance(part, sympy.Eq) for part in parts)


def _collapsed(value: Value) -> Value:
    """Shortens a chain such as x = 1 + 2 = 3 to its ends."""
    if not (isinstance(value, sympy.And) and _is_equation(value)):
        return value
    links = written_order(value)
    return sympy.Eq(links[0].lhs, links[-1].rhs, evaluate=False)


def _solution_set(value: Value) -> Value | None:
    """Returns the set that inequalities in one variable describe."""
    parts = value.args if isinstance(value, sympy.FiniteSet) else [value]
    are_inequalities = all(isinstance(part, Relational | sympy.And) and not _is_equation(part) for part in parts)
    if not are_inequalities or len(value.free_symbols) != 1 or value.atoms(sympy.core.function.AppliedUndef):
        return None
    return sympy.Union(*[part.doit().as_set() for part in parts])


def _names_several(value: Value) -> bool:
    """Whether a list is like "x = 1, y = 2", so that the order of bare values matters."""
    return len({item.lhs for item in value.args if isinstance(item, sympy.Eq)}) > 1


class _Comparison:
    def __init__(self, has_decimals: bool) -> None:
        self._has_decimals = has_decimals

    def equal(self, gold: Value, reply: Value) -> bool:
        if gold == reply:
            return True
        gold = _collapsed(gold)
        reply = _collapsed(reply)
        if isinstance(gold, sympy.Eq) and isinstance(reply, sympy.Eq):
            return self._equations_equal(gold, reply)
        if isinstance(reply, sympy.Eq) and not isinstance(gold, sympy.FiniteSet):
            return self.equal(gold, reply.rhs)
        if isinstance(gold, sympy.Eq) and not isinstance(reply, sympy.FiniteSet):
            return self._is_assignment(gold) and self.equal(gold.rhs, reply)

        gold_set = _solution_set(gold)
        reply_set = _solution_set(reply)
        if gold_set is not None and reply_set is not None:
            return gold.free_symbols == reply.free_symbols and self.equal(gold_set, reply_set)
        if gold_set is not None or reply_set is not None:
            other = reply if reply_set is None else gold
            solutions = gold_set if reply_set is None else reply_set
            other = other.rhs if isinstance(other, sympy.Eq) else other
            return isinstance(other, sympy.Set) and self.equal(solutions, other)
        return self._values_equal(gold, reply)

    @staticmethod
    def _is_assignment(equation: Value) -> bool:
        """Whether an equation names a value, as f(x) = 2x does and x + y = 0 does not."""
        return not isinstance(equation.lhs, sympy.Add | sympy.Pow) or not equation.lhs.free_symbols

    def _equations_equal(self, gold: Value, reply: Value) -> bool:
        if gold.lhs == reply.lhs:
            return self.equal(gold.rhs, reply.rhs)
        if not all(isinstance(side, sympy.Expr) for side in (*gold.args, *reply.args)):
            return False
        if not gold.free_symbols:
            return self.equal(gold.rhs, reply.rhs)
        ratio = sympy.simplify((gold.lhs - gold.rhs) / (reply.lhs - reply.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)

    def _values_equal(self, gold: Value, reply: Value) -> bool:
        if isinstance(gold, sympy.Interval) and isinstance(reply, sympy.Interval):
            return gold.args[2:] == reply.args[2:] and self._in_order(gold.args[:2], reply.args[:2])
        if isinstance(gold, sympy.MatrixBase) and isinstance(reply, sympy.MatrixBase):
            return gold.shape == reply.shape and self._in_order(list(gold), list(reply))
        gold_items = _sequence(gold)
        reply_items = _sequence(reply)
        if gold_items is not None and reply_items is not None:
            are_lists = isinstance(gold, sympy.FiniteSet) and isinstance(reply, sympy.FiniteSet)
            if are_lists and _names_several(gold) == _names_several(reply):
                return self._in_any_order(gold_items, reply_items)
            if self._in_order(gold_items, reply_items):
                return True
        if isinstance(gold, sympy.FiniteSet) or isinstance(reply, sympy.FiniteSet):
            return self._list_equals_one(gold, reply)
        if isinstance(gold, sympy.Tuple) or isinstance(reply, sympy.Tuple):
            return False
        return self._expressions_equal(gold, reply)

    def _list_equals_one(self, gold: Value, reply: Value) -> bool:
        """Compares a list with one value, which each item must equal, as in "1/2 or 0.5"."""
        if isinstance(gold, sympy.Eq):
            return self._is_assignment(gold) and self.equal(gold.rhs, reply)
        if isinstance(reply, sympy.Eq):
            return self.equal(gold, reply.rhs)
        if isinstance(gold, sympy.FiniteSet):
            return not _names_several(gold) and all(self.equal(item, reply) for item in gold.args)
        return all(self.equal(gold, item) for item in reply.args)

    def _in_order(self, gold: Any, reply: Any) -> bool:
        return len(gold) == len(reply) and all(map(self.equal, gold, reply))

    def _in_any_order(self, gold: list[Value], reply: list[Value]) -> bool:
        has_all = all(any(self.equal(wanted, given) for given in reply) for wanted in gold)
        return has_all and all(any(self.equal(wanted, given) for wanted in gold) for given in reply)

    def _expressions_equal(self, gold: Value, reply: Value) -> bool:
        if isinstance(gold, sympy.Expr) and isinstance(reply, sympy.Expr) and not gold.is_Matrix:
            imaginary = {sympy.Symbol("i", real=True): sympy.I}  # the parser makes a variable of it
            gold = gold.xreplace(imaginary).doit()
            reply = reply.xreplace(imaginary).doit()
            if gold.is_number and reply.is_number:
                return _numbers_equal(gold, reply, self._has_decimals)
        return math_verify.verify(gold, reply, numeric_precision=_DIGITS, timeout_seconds=None)


def values_equal(gold: Value, reply: Value, has_decimals: bool) -> bool:
    """Whether two values are equal. With `has_decimals`, a number may be the other's rounding."""
    try:
        if _is_too_large(gold) or _is_too_large(reply):
            return bool(gold == reply)
        return _Comparison(has_decimals).equal(gold, reply)
    except Exception:  # SymPy raises many kinds on values that it cannot relate
        return False


def is_rounding(exact: Value, rounded: Value) -> bool:
    """Whether a number is within 5% of another, as the two sides of "≈" should be."""
    try:
        return not _is_too_large(exact) and not _is_too_large(rounded) and bool(abs(rounded / exact - 1) < 0.05)
    except Exception:  # as above
        return False
