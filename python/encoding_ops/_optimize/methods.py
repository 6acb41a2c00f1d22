"""From a method to its syntax tree, and from the rewritten tree back to a method."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import warnings
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType

import torch

from encoding_ops._optimize import deferred, layers, substitutes
from encoding_ops._optimize.rewriter import Rewriter, helper_name

_RUNTIME = {
    **{name: getattr(deferred, name) for name in ("add", "add_in_place", "force", "hold")},
    "call": layers.call,
    "call_function": layers.call_function,
    "dynamo_callback": torch._C._dynamo.eval_frame.get_eval_frame_callback,
    "is_compiling": torch.compiler.is_compiling,
    "substitute": substitutes.substitute,
}
_READ_VARIABLES = {"eval", "exec", "locals", "vars", "_getframe", "currentframe"}
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked", "_buffers", "buffers"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class UnsafeError(Exception):
    """Says why a method or a module is left alone."""


@dataclass(frozen=True)
class Rewritten:
    function: FunctionType
    helpers_used: frozenset[str]


@functools.lru_cache(maxsize=1024)
def rewrite(owner: type, function: FunctionType, fuses: bool) -> Rewritten:
    tree = _tree_of(function)
    rewriter = Rewriter(tree, owner, fuses)
    changed = copy.copy(tree)
    changed.body = rewriter.rewrite()
    code = _compile(changed, function)
    public = _bind(code, function, finish=deferred.force)
    # With the original behind it, TorchScript and inspect read what the author wrote.
    functools.update_wrapper(public, function)
    if rewriter.input is not None:
        step = _bind(code, function, finish=lambda value: value)
        setattr(public, layers.DEFERRING, (public, step))
    return Rewritten(public, frozenset(rewriter.helpers_used))


def _tree_of(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    if hasattr(function, "__wrapped__"):
        raise UnsafeError("has a decorator")
    if code.co_flags & _SUSPENDS or _READ_VARIABLES.intersection(code.co_names):
        raise UnsafeError("is a generator, or reads its variables by name")
    if _STATISTICS.intersection(code.co_names):  # it would read them before a deferred update
        raise UnsafeError("reads running statistics")
    try:
        lines, start = inspect.getsourcelines(code)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*invalid escape sequence")
            # Under an `if`, so that the lines keep their indentation.
            indented = lines[0][0].isspace()
            module = ast.parse("if True:\n" * indented + "".join(lines))
    except (OSError, SyntaxError, IndexError) as error:
        raise UnsafeError("has no source to read") from error
    tree = ast.increment_lineno(module, start - 1 - indented).body[0]
    tree = tree.body[0] if isinstance(tree, ast.If) else tree
    if not isinstance(tree, ast.FunctionDef) or not tree.args.args or tree.args.posonlyargs:
        raise UnsafeError("is not a plain method")
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(tree)):
        raise UnsafeError("assigns inside an expression")
    if _instructions(_compile(tree, function)) != _instructions(code):
        raise UnsafeError("is not what its file now says")
    return tree


def _compile(tree: ast.FunctionDef, function: FunctionType) -> CodeType:
    """Inside a function, so that the closure and our helpers are free variables."""
    original = function.__code__
    free = [*original.co_freevars, *map(helper_name, [*_RUNTIME, "finish", "original"])]
    module = ast.parse(f"def outer({', '.join(free)}): pass")
    method = copy.copy(tree)
    # Under another name, or a method that calls a function of its own name would find itself.
    method.name, method.decorator_list = helper_name("method"), []
    module.body[0].body = [method]  # type: ignore[attr-defined]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(
        ast.fix_missing_locations(module), original.co_filename, "exec", flags, True
    )
    for name in ("outer", method.name):
        code = next(inner for inner in code.co_consts if getattr(inner, "co_name", "") == name)
    return code.replace(co_name=original.co_name, co_firstlineno=original.co_firstlineno)


def _bind(code: CodeType, original: FunctionType, finish: object) -> FunctionType:
    helpers = _RUNTIME | {"finish": finish, "original": original}
    cells = {helper_name(name): CellType(value) for name, value in helpers.items()}
    cells.update(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    """What the code does. Python compiles a call differently if the file imports its owner."""
    listing: list[tuple[str, object]] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("METHOD", "ATTR"), instruction.argval
        if isinstance(value, CodeType):
            value = _instructions(value)
        elif instruction.opcode in dis.hasjrel or (isinstance(value, str) and "<locals>" in value):
            value = None
        if name not in ("PUSH_NULL", "EXTENDED_ARG"):
            listing.append(("CALL" if name.startswith("CALL") else name, value))
    return listing
