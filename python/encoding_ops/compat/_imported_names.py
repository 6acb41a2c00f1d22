"""What a file's imports say about its dotted names."""

import ast
from collections import defaultdict

# What a name from a star import is taken for.
_CUSTOMARY = {"F": "torch.nn.functional", "nn": "torch.nn", "torch": "torch"}


class ImportedNames:
    def __init__(self, tree: ast.Module) -> None:
        self._paths: dict[str, set[str]] = defaultdict(set)
        self._from_modules: set[str] = set()
        self._assigned: set[str] = set()
        self._locals: set[ast.Name] = set()  # the uses of a function's own variables
        for node in ast.walk(tree):
            self._note(node)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._paths[alias.asname or path].add(path)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                for alias in aliases:
                    name = alias.asname or alias.name
                    self._paths[name].add(f"{'.' * level}{module}.{alias.name}")
                    self._from_modules.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                inner = list(ast.walk(node))
                own = set(map(_name_bound_by, inner))
                self._locals.update(n for n in inner if isinstance(n, ast.Name) and n.id in own)
            case _ if name := _name_bound_by(node):
                self._assigned.add(name)

    def has(self, wanted: str) -> bool:
        """Whether the file imports this, or something inside it."""
        paths = (path for paths in self._paths.values() for path in paths)
        return any(f"{path}.".startswith(f"{wanted}.") for path in paths)

    def may_be(self, node: ast.expr, path: str) -> bool:
        """Whether the expression can stand for this module. Any module can pass on another."""
        head, rest = _split(node)
        if head in self._from_modules or self._is_from_star(head):
            return True
        return any(start + rest == path for start in self._paths.get(head, ()))

    def is_imported_as(self, node: ast.expr, path: str) -> bool:
        """Whether the file's imports make the expression stand for this module."""
        head, rest = _split(node)
        starts = self._paths.get(head, set())
        if self._is_from_star(head) and head in _CUSTOMARY:
            starts = {_CUSTOMARY[head]}
        is_local = not self._locals.isdisjoint(ast.walk(node))
        return not is_local and any(start + rest == path for start in starts)

    def _is_from_star(self, name: str) -> bool:
        is_bound = name in self._paths or name in self._assigned
        return bool(name) and "*" in self._paths and not is_bound


def _name_bound_by(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
    return ""


def _split(node: ast.expr) -> tuple[str, str]:
    """``a.b.c`` as "a" and ".b.c". The first is empty unless the expression is a dotted name."""
    rest = ""
    while isinstance(node, ast.Attribute):
        rest = f".{node.attr}{rest}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else "", rest
