"""Files that projects copy into packages of any name. They are told by what they hold."""

import ast
from importlib.machinery import ModuleSpec
from pathlib import Path

from encoding_ops.compat import _table
from encoding_ops.compat._vendored import methods_of, names_bound_by, statements_in

FILE_NAMES = ("functions", "softsplat")
_SPLATTERS = {"softsplat", "softsplat_func", "FunctionSoftsplat", "_FunctionSoftsplat"}


def row_of(spec: ModuleSpec) -> str | None:
    """The row that replaces a module with one of ``FILE_NAMES``, if it is such a copy."""
    if not spec.origin or not spec.origin.endswith(".py"):
        return None
    file = Path(spec.origin)
    return _softsplat_row(file) if spec.name.endswith("softsplat") else _inplace_abn_row(file)


def is_of_inplace_abn_0(spec: ModuleSpec) -> bool:
    """Version 1 has its layers in ``abn.py``."""
    return bool(spec.origin) and Path(spec.origin or "").with_name("bn.py").is_file()


def _inplace_abn_row(file: Path) -> str | None:
    if not (file.parent / "src" / "inplace_abn.cpp").is_file():
        return None
    # Before 0.1, an argument `extra` held the queues of DataParallel's replicas.
    is_distributed = any(
        "extra" not in [argument.arg for argument in forward.args.args]
        for node in statements_in(file)
        if isinstance(node, ast.ClassDef) and node.name == "InPlaceABNSync"
        for forward in methods_of(node, "forward")
    )
    return _table.INPLACE_ABN_0 if is_distributed else None


def _softsplat_row(file: Path) -> str | None:
    statements = statements_in(file)
    definitions = {
        name: node
        for node in statements
        if not isinstance(node, ast.ImportFrom)
        for name in names_bound_by(node)
    }
    # A port to stock torch, Triton or Taichi has the same names, and runs as it is.
    if _SPLATTERS.isdisjoint(definitions) or not any(map(_imports_cupy, statements)):
        return None
    older = definitions.get("FunctionSoftsplat")
    adds_epsilon = older is not None and any(
        isinstance(node, ast.Constant) and node.value == 1e-7 for node in ast.walk(older)
    )
    return _table.SOFTSPLAT_2020 if adds_epsilon else "softsplat"


def _imports_cupy(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Import) and any(alias.name == "cupy" for alias in node.names)
        for node in ast.walk(statement)
    )
