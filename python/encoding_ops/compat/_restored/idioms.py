"""Expressions that used to work: how each is found in a file, and what it then runs."""

# ruff: noqa: ANN401 (an operand may be anything)

import ast
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from encoding_ops.compat._restored.rows import runtime_call

_RESHAPERS = {"resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


def rewrite_conversion(node: ast.AST) -> None:
    match node:
        case ast.Call(func=ast.Name(id="int" | "float"), args=[value], keywords=[]):
            if not isinstance(value, ast.Starred | ast.Constant):
                node.args = [runtime_call("idioms.as_scalar", value)]


def as_scalar(value: Any) -> Any:
    """NumPy used to convert an array of one element, whatever its rank."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.ndim > 0 and value.size == 1:
        return numpy.asarray(value).reshape(())
    return value


def rewrite_find_contours(node: ast.AST) -> None:
    match node:
        case ast.Assign(
            targets=[ast.Tuple(elts=[_, _, _] as targets)],
            value=ast.Call(func=ast.Attribute(attr="findContours") | ast.Name(id="findContours")),
        ) if not any(isinstance(target, ast.Starred) for target in targets):
            assert isinstance(node.value, ast.Call)
            node.value.args.insert(0, node.value.func)
            node.value.func = runtime_call("idioms.image_and_contours").func


def image_and_contours(find: Callable[..., Any], /, image: Any, *rest: Any, **options: Any) -> Any:
    """Only OpenCV 3 returned the image too."""
    results = find(image, *rest, **options)
    return (image, *results) if len(results) == 2 else results


def rewrite_first_of_data(node: ast.AST) -> None:
    match node:
        case ast.Subscript(
            value=ast.Attribute(attr="data"), slice=ast.Constant(value=0), ctx=ast.Load()
        ):
            node.value = runtime_call("idioms.indexable", node.value)


def indexable(data: Any) -> Any:
    """A loss used to be a tensor of one element, and an element a Python number."""
    return [data.item()] if isinstance(data, Tensor) and data.dim() == 0 else data


def rewrite_reshaping_of_data(node: ast.AST) -> None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Attribute(value=owner, attr="data"), attr=name)):
            if name in _RESHAPERS:
                node.args[:0] = [owner, ast.Constant(name)]
                node.func = runtime_call("idioms.reshape_data").func


def reshape_data(owner: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
    """``x.data`` used to share its shape with ``x``, and not only its memory."""
    data = owner.data
    result = getattr(data, method)(*arguments, **options)
    if isinstance(owner, Tensor):
        owner.data = data
    return result


def rewrite_division(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            if not isinstance(left, ast.Constant) and not isinstance(right, ast.Constant):
                return runtime_call("idioms.divide", left, right)
    return None


def divide(left: Any, right: Any) -> Any:
    """A scalar on a GPU used to count as a number beside a tensor on the CPU."""
    if isinstance(left, Tensor) and isinstance(right, Tensor) and left.is_cpu != right.is_cpu:
        on_cpu, on_gpu = (left, right) if left.is_cpu else (right, left)
        if on_gpu.dim() == 0 and on_cpu.dim() > 0:
            return left.cpu() / right.cpu()
    return left / right
