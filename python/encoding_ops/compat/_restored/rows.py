"""The kinds of row in the table of restored things."""

import ast
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any, ClassVar

from encoding_ops.compat._project import Version

RUNTIME = "__restored__"  # what rewritten files call the table's package


def runtime_call(function: str, *arguments: ast.expr) -> ast.Call:
    callee: ast.expr = ast.Name(RUNTIME, ast.Load())
    for name in function.split("."):
        callee = ast.Attribute(callee, name, ast.Load())
    return ast.Call(callee, list(arguments), [])


@dataclass
class Row:
    key: str
    _: KW_ONLY
    before: Version | None = None  # only for code that was written for a torch older than this

    @property
    def owner(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    def applies_to(self, written_for: Version | None) -> bool:
        return self.before is None or (written_for is not None and written_for < self.before)


@dataclass
class Name(Row):
    """An attribute of a module."""

    value: Any
    only_when_called: ClassVar[bool] = False

    def of(self, module: ModuleType) -> object:
        return self.value


class Removed(Name):
    """A name that newer versions of its module lack."""

    def of(self, module: ModuleType) -> object:
        return vars(module).get(self.name, self.value)


class Derived(Name):
    """A removed name whose value ``value(module)`` makes from what has replaced it."""

    def of(self, module: ModuleType) -> object:
        return vars(module).get(self.name) or self.value(module)


class Module(Name):
    """A module that is gone or emptied, and ours that stands for it."""


class Changed(Name):
    """A function that refuses what it took, or returns something else."""

    # Some libraries know a function that is passed to them by its identity, as pandas does np.mean.
    only_when_called = True


@dataclass
class Default(Name):
    """A function whose argument at this position had another default."""

    keyword: str
    position: int
    old: object

    def is_left_out_of(self, call: ast.Call) -> bool:
        keywords = {keyword.arg for keyword in call.keywords}
        is_unpacked = None in keywords or any(isinstance(item, ast.Starred) for item in call.args)
        is_given = self.keyword in keywords or len(call.args) > self.position
        return bool(call.args or keywords) and not is_unpacked and not is_given


@dataclass
class Method(Row):
    """A method that instances of a class have lost."""

    kind: type
    function: Callable[..., object]


@dataclass
class Idiom(Row):
    """Code that no name stands for. ``rewrite`` changes a node of that form, or returns another."""

    rewrite: Callable[[ast.AST], ast.expr | None]
