"""What export has assumed of a program's sizes, in a form that encoding-server can evaluate.

With ``Dim.AUTO`` or ``Dim.DYNAMIC`` it may assume more than the shapes show, such as that a height
is even. Compiled code relies on that, and does not check it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:  # it is slow to import
    from sympy import Basic  # type: ignore[import-untyped]

# Each of sympy's and torch's functions, from the server's operators, in postfix notation.
_FORMULAS = {
    "Add": "a b +",
    "Mul": "a b *",
    "And": "a b *",
    "Or": "a b max",
    "Max": "a b max",
    "Min": "a -1 * b -1 * max -1 *",
    "FloorDiv": "a b //",
    "CleanDiv": "a b //",
    "Mod": "a a b // b * -1 * +",
    "PythonMod": "a a b // b * -1 * +",
    "IntTrueDiv": "a b /",
    "FloatTrueDiv": "a b /",
    "ToFloat": "a",
    "TruncToInt": "a 1 //",
    "FloorToInt": "a 1 //",
    "CeilToInt": "a -1 // -1 *",
    "Equality": "a b ==",
    "Unequality": "a b == 0 ==",
    "LessThan": "a b <=",
    "GreaterThan": "b a <=",
    "StrictLessThan": "b a <= 0 ==",
    "StrictGreaterThan": "a b <= 0 ==",
}


def shape_guards(inputs: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Each guard's postfix form, by its text. ``inputs`` are the fake tensors of the graph."""
    places: dict[str, str] = {}  # what the server calls a symbol, and what a client would
    guards = []
    sizes = list(_symbolic_sizes(inputs))
    for place, size in sizes:
        offset, term = size.node.expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        plain = place if offset == 0 else f"({place} - {offset})"
        places.setdefault(str(symbol), plain if scale == 1 else f"({plain} / {scale})")
        if not symbol.is_Symbol:  # the server takes a product of sizes for a symbol of its own
            guards.append(
                (f"Eq({place}, {size.node.expr})", [str(symbol), *_postfix(symbol), "=="])
            )
    if sizes:
        environment = sizes[0][1].node.shape_env
        for guard in (environment.replace(guard.expr) for guard in environment.guards):
            if _protects_memory(guard) and set(map(str, guard.free_symbols)) <= set(places):
                guards.append((str(guard), _postfix(guard)))
    return {
        re.sub(r"\w+", lambda word: places.get(word[0], word[0]), text): postfix
        for text, postfix in guards
    }


def _symbolic_sizes(inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, torch.SymInt]]:
    for name, tensor in inputs.items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                yield f"{name}.shape[{axis}]", size


def _protects_memory(guard: "Basic") -> bool:
    """Export also assumes that no size is 0 or 1, but the code serves those sizes too."""
    kind = type(guard).__name__
    if kind in ("And", "Or"):
        return (any if kind == "And" else all)(map(_protects_memory, guard.args))
    if not guard.is_Relational or kind == "Unequality":
        return False
    if kind == "Equality" or not guard.lts.is_number:
        return True
    return bool(guard.lts > (1 if kind.startswith("Strict") else 2))


def _postfix(expression: "Basic") -> list[str]:
    if expression.is_number:
        return [repr(float(expression))]
    if expression.is_Symbol:
        return [str(expression)]
    kind, operands = type(expression).__name__, expression.args
    if kind == "Pow" and operands[1].is_Integer and operands[1] > 0:
        kind, operands = "Mul", [operands[0]] * int(operands[1])
    if kind not in _FORMULAS:
        raise ValueError(
            f"package: the program's sizes depend on {expression}, which the server cannot check. "
            "Export it with a named Dim for each size."
        )
    result, *rest = map(_postfix, operands)
    for operand in rest or [[]]:
        values = {"a": result, "b": operand}
        result = [token for word in _FORMULAS[kind].split() for token in values.get(word, [word])]
    return result
