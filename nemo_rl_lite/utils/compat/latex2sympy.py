"""Private uses of math-verify's LaTeX parser. Tested with latex2sympy2_extended 1.11."""

from typing import Any


def written_order(value: Any) -> list[Any]:
    """Returns the items of a parsed list, or the links of a chain of relations, in the order that they were written.

    SymPy sorts them, and the parser keeps the order only in a private attribute.
    """
    return list(getattr(value, "_unsorted_args", value.args))
