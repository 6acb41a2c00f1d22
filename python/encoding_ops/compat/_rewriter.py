"""Compiles one of the project's files so that it gets the rows of the table of restored things.

A module's attribute, as in ``np.int``, becomes a call that asks the table at run time, so a
namesake keeps its meaning. No library is patched, and every node keeps its line. TorchScript reads
the text and not the tree, so it sees only the keywords that ``_text_edits`` adds.
"""

import ast
import io
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType

from encoding_ops.compat import _restored, _text_edits
from encoding_ops.compat._imported_names import ImportedNames
from encoding_ops.compat._project import Version
from encoding_ops.compat._restored.rows import (
    RUNTIME,
    Changed,
    Idiom,
    Method,
    Module,
    Name,
    Row,
    runtime_call,
)
from encoding_ops.compat._sibling_imports import SiblingImports


def compile_restored(source: bytes, path: str, written_for: Version | None) -> CodeType:
    rows = [row for row in _restored.TABLE if row.applies_to(written_for)]
    with warnings.catch_warnings(), _room_for_deep_trees():
        # Old docstrings are full of invalid escapes, and no cache would spare the next run these.
        warnings.filterwarnings("ignore", message=".*invalid escape sequence")
        text = on_disk = _decode(source)
        try:
            tree = ast.parse(source, path)
        except SyntaxError:
            if (text := _text_edits.rename_async(text)) == on_disk:
                raise
            tree = ast.parse(text, path)
        names = ImportedNames(tree)
        text = _text_edits.spell_out_defaults(text, tree, names, rows)
        if text != on_disk:
            # Without a time stamp, inspect takes this text for the file's.
            linecache.cache[path] = len(text), None, _text_edits.lines_of(text), path
        if names.has("numba"):
            # numba compiles bytecode, and could not call the table. Leave what works today alone.
            rows = [row for row in rows if not isinstance(row, Changed | Method | Idiom)]
        is_in_package = Path(path).with_name("__init__.py").is_file()
        if is_in_package and not names.has("__future__.absolute_import"):
            SiblingImports(Path(path)).visit(tree)
        _Rewriter(rows, names).visit(tree)
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _decode(source: bytes) -> str:
    """Python lets a comment hold bytes of another encoding."""
    first_lines = io.BytesIO(source.decode(errors="replace").encode())
    encoding, _ = tokenize.detect_encoding(first_lines.readline)
    return io.TextIOWrapper(io.BytesIO(source), encoding, errors="replace").read()


@contextmanager
def _room_for_deep_trees() -> Iterator[None]:
    """Each ``elif`` and each term of a sum is one level, and takes several calls to visit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10_000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, rows: list[Row], names: ImportedNames) -> None:
        self.names = names
        self.attributes = {row.key: row for row in rows if isinstance(row, Name)}
        self.methods = {row.name for row in rows if isinstance(row, Method)}
        self.idioms = [row for row in rows if isinstance(row, Idiom)]
        self.kept_as_text: set[ast.AST | None] = set()

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.pattern) or node in self.kept_as_text:  # a pattern admits no calls
            return node
        rewritten: ast.AST | list[ast.stmt] = super().visit(node)
        for idiom in self.idioms:
            if replacement := idiom.rewrite(node):
                return ast.copy_location(replacement, node)
        return rewritten

    def visit_Module(self, node: ast.Module) -> ast.Module:
        if self.names.has("__future__.annotations"):
            fields = "annotation", "returns"
            self.kept_as_text = {getattr(n, f, None) for n in ast.walk(node) for f in fields}
        self.generic_visit(node)
        if any(isinstance(item, ast.Name) and item.id == RUNTIME for item in ast.walk(node)):
            start = int(ast.get_docstring(node) is not None)
            while getattr(node.body[start], "module", None) == "__future__":
                start += 1
            statement = ast.Import([ast.alias(_restored.__name__, RUNTIME)])
            node.body.insert(start, ast.copy_location(statement, node.body[start]))
        return node

    def visit_Import(self, node: ast.Import) -> ast.Import:
        for alias in node.names:
            if isinstance(row := self.attributes.get(alias.name), Module):
                # Without `as`, the statement binds the package, whose attribute is a row.
                alias.name = row.value.__name__ if alias.asname else row.owner
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.level or not node.module:
            return [node]
        if isinstance(row := self.attributes.get(node.module), Module):
            node.module = row.value.__name__
            return [node]
        restored = [name for name in node.names if f"{node.module}.{name.name}" in self.attributes]
        node.names = [name for name in node.names if name not in restored]
        statements: list[ast.stmt] = [node] if node.names else []
        for alias in restored:
            value = runtime_call("imported", ast.Constant(node.module), ast.Constant(alias.name))
            target = ast.Name(alias.asname or alias.name, ast.Store())
            statements.append(ast.copy_location(ast.Assign([target], value), node))
        return statements

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return self._attribute(node, is_called=False)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        callee, node.func = node.func, ast.Constant(None)  # so that it is visited only once
        self.generic_visit(node)
        if isinstance(callee, ast.Attribute):
            node.func = self._attribute(callee, is_called=True)
            if node.func is not callee:
                node.lineno, node.col_offset = node.func.lineno, node.func.col_offset
        else:
            node.func = self.visit(callee)  # type: ignore[assignment]
        return node

    def _attribute(self, node: ast.Attribute, is_called: bool) -> ast.expr:
        is_restored = (is_called and node.attr in self.methods) or any(
            row.name == node.attr
            and (is_called or not row.only_when_called)
            and self.names.may_be(node.value, row.owner)
            for row in self.attributes.values()
        )
        self.generic_visit(node)
        if not is_restored or not isinstance(node.ctx, ast.Load):
            return node
        lookup = runtime_call("attribute", node.value, ast.Constant(node.attr))
        ast.copy_location(lookup, node)
        if node.end_lineno and node.end_lineno > node.lineno:
            lookup.lineno, lookup.col_offset = node.end_lineno, 0  # Python reports the name's line
        return lookup
