"""The translation of guards, against sympy's own evaluation."""

import itertools
import operator

import pytest
import sympy
from torch.utils._sympy import functions

from encoding_ops._shape_guards import _postfix

H, W = sympy.symbols("h w", integer=True, positive=True)
OPERATORS = {"+": operator.add, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv}
OPERATORS |= {"==": operator.eq, "<=": operator.le, "max": max}
RATIO = functions.IntTrueDiv(H, W)


@pytest.mark.parametrize(
    "expression",
    [
        H**3 - 2 * H * W + 1,
        functions.FloorDiv(H - 3, W),
        functions.PythonMod(H - 3, W),
        sympy.Max(H, W, 3) - sympy.Min(H, W, 3),
        functions.CeilToInt(RATIO) + 10 * functions.TruncToInt(1.5 * functions.ToFloat(H)),
        (H < W) & sympy.Ne(H, 2) | (H > W + 2),
        (H >= W) & (H <= 2 * W),
    ],
    ids=str,
)
def test_postfix_form_has_the_same_value(expression):
    for h, w in itertools.product(range(1, 7), repeat=2):
        stack = []
        for token in _postfix(expression):
            if token in OPERATORS:
                stack[-2:] = [OPERATORS[token](*stack[-2:])]
            else:
                stack.append(float({"h": h, "w": w}.get(token, token)))
        value = expression.subs({H: h, W: w})
        assert stack == [bool(value) if value.is_Boolean else int(value)]


def test_function_that_the_server_lacks_is_refused():
    with pytest.raises(ValueError, match="cannot check"):
        _postfix(sympy.Eq(sympy.log(H), W))
