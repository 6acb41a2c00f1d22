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
    """A function whose ``align_corners``, at this position, was True by default."""

    original: object
    position: int | None = None  # None for a class, whose instances TorchScript finds complete
    only_linear: bool = False  # the argument before it is a mode, and the others refuse it

    def of(self, module: ModuleType) -> object:
        """A project that has patched the function has chosen for itself."""
        current = getattr(module, self.name)
        return self.value if current is self.original else current

    def old_in(self, call: ast.Call) -> str | None:
        """The old default as an expression, if the call leaves it out."""
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        is_unpacked = None in keywords or any(isinstance(item, ast.Starred) for item in call.args)
        if self.position is None or is_unpacked or not (call.args or keywords):
            return None
        if "align_corners" in keywords or len(call.args) > self.position:
            return None
        if not self.only_linear:
            return "True"
        mode = call.args[-1] if len(call.args) == self.position else keywords.get("mode")
        return f"True if ({ast.unparse(mode)}).endswith('linear') else None" if mode else None


@dataclass
class Method(Row):
    """A method that instances of a class have lost."""

    kind: type
    function: Callable[..., object]


@dataclass
class Idiom(Row):
    """Code that no name stands for. ``rewrite`` changes a node of that form, or returns another."""

    rewrite: Callable[[ast.AST], ast.expr | None]
