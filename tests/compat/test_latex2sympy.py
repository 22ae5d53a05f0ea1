import math_verify

from nemo_rl_lite.utils.compat.latex2sympy import written_order


def test_a_lists_items_come_in_the_order_that_they_were_written():
    parsed = math_verify.parse("$3, 1, 2$")[0]
    assert list(parsed.args) == [1, 2, 3]
    assert written_order(parsed) == [3, 1, 2]
