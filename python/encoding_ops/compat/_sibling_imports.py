"""Python 2 let a module import its sibling by the bare name. Here that is the second choice."""

import ast
from pathlib import Path

from encoding_ops.compat._restored.rows import runtime_call


class SiblingImports(ast.NodeTransformer):
    def __init__(self, file: Path) -> None:
        self.file = file

    def visit_Try(self, node: ast.Try) -> ast.Try:
        return node  # an optional library must stay absent, though a sibling is named after it

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            head, (package, _, last) = alias.name.partition(".")[0], alias.name.rpartition(".")
            relative: list[ast.stmt] = [_from_here(package, last, alias.asname)]
            if package and not alias.asname:  # `import a.b` binds a
                relative = [_from_here(package, last, head), _from_here("", head, None)]
            absolute = ast.copy_location(ast.Import([alias]), node)
            statements.append(self._either(head, relative, absolute))
        return statements

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.level or not node.module:
            return node
        relative = ast.ImportFrom(node.module, node.names, 1)
        return self._either(node.module.partition(".")[0], [relative], node)

    def _either(self, name: str, relative: list[ast.stmt], absolute: ast.stmt) -> ast.stmt:
        files = f"{name}.py", f"{name}/__init__.py"
        if name == self.file.stem or not any((self.file.parent / f).is_file() for f in files):
            return absolute
        package = ast.Name("__package__", ast.Load())
        test = runtime_call("is_only_a_sibling", ast.Constant(name), package)
        return ast.copy_location(ast.If(test, relative, [absolute]), absolute)


def _from_here(package: str, name: str, asname: str | None) -> ast.ImportFrom:
    return ast.ImportFrom(package or None, [ast.alias(name, asname)], 1)
