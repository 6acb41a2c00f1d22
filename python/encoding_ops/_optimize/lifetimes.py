"""Where a method's variable may hold a deferred batch norm, and which read may take it away.

A deferred norm must run on every path, before anything that could change its meaning. So a variable
holds one only if every path soon reads it. And the tensor that it stands for is never computed once
something is fused into it, so only the variable's last read may do that.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence

SCOPES = (
    ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda,
    ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
)  # fmt: skip
_INSPECTORS = {"getattr", "hasattr", "isinstance", "len"}  # they run no layer
_ITERATORS = {"enumerate", "range", "reversed", "zip", *_INSPECTORS}  # nor do these
_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr


# The children that may be called while a norm is deferred, or None if anything may happen.
Wait = frozenset[str] | None


class Lifetimes:
    def __init__(self, method: ast.FunctionDef, owner: type) -> None:
        self._method, self._owner = method, owner
        self._self = method.args.args[0].arg
        self._successors: dict[ast.AST, list[ast.stmt | None]] = {method: [method.body[0]]}
        self._live_after: dict[ast.stmt, set[str]] = {}
        self._all_names = {node.id for node in ast.walk(method) if isinstance(node, ast.Name)}
        self.locals = {node.arg for node in ast.walk(method.args) if isinstance(node, ast.arg)}
        self.locals.update(name.id for name in _names(method) if isinstance(name.ctx, ast.Store))
        self._link(method.body, None)
        self._live_before(method.body, set())
        # These may be read from elsewhere, at any time.
        self.escaping: set[str] = set()
        for node in ast.walk(method):
            if isinstance(node, ast.Global | ast.Nonlocal):
                self.escaping.update(node.names)
            elif isinstance(node, SCOPES) and node is not method:
                self.escaping.update(name.id for name in _names(node))

    def is_last_read(self, statement: ast.stmt, read: ast.Name) -> bool:
        if statement not in self._live_after or _reads(statement, read.id) != [read]:
            return False
        return read.id in _assigned(statement) or read.id not in self._live_after[statement]

    def wait_after(self, start: ast.stmt, variable: str) -> Wait:
        """What happens between a statement, or the method's start, and the next read."""
        children: frozenset[str] = frozenset()
        pending, seen = list(self._successors[start]), set()
        while pending:
            statement = pending.pop()
            if statement in seen:
                continue
            seen.add(statement)
            if statement is None or (head := _head_of(statement)) is None:
                return None
            if reads := _reads(head, variable):
                if any(_reads(node, variable) for node in _conditionals(head)):
                    return None
            elif _only_binds_others(statement, variable):
                pending += self._successors[statement]
            else:
                return None
            if (wait := self.wait_for(head, reads)) is None:
                return None
            children |= wait
        return children

    def wait_for(self, part: ast.AST, reads: Sequence[ast.Name] = ()) -> Wait:
        """For code that runs first. A call that takes all the ``reads`` comes after them."""
        children = set()
        for node in ast.walk(part):
            match node:
                case ast.Call(func=ast.Name(id=name)) if name in _INSPECTORS:
                    pass
                case ast.Call() if not reads or not all(_holds(node, read) for read in reads):
                    children.add(self.child_called_by(node))
                case ast.Attribute(value=ast.Name(id=self._self), attr=name):
                    if isinstance(getattr(self._owner, name, None), property):
                        return None
        return None if None in children else frozenset(filter(None, children))

    def child_called_by(self, call: ast.Call) -> str | None:
        """``a``, for ``self.a(...)``, ``self.a.b(...)`` or ``self.a[i](...)``."""
        node = call.func
        while isinstance(node, ast.Attribute | ast.Subscript):
            match node:
                case ast.Attribute(value=ast.Name(id=self._self), attr=name):
                    return None if hasattr(self._owner, name) else name
            node = node.value
        return None

    def _link(self, body: list[ast.stmt], after: ast.stmt | None) -> None:
        """None stands for where a deferred norm must not go: out of a ``with``, for instance."""
        for statement, following in zip(body, [*body[1:], after], strict=False):
            self._successors[statement] = [following]
            match statement:
                case ast.If(body=then, orelse=otherwise):
                    self._successors[statement] = [
                        then[0],
                        otherwise[0] if otherwise else following,
                    ]
                    self._link(then, following)
                    self._link(otherwise, following)
                case ast.For(target=target, iter=items, body=loop, orelse=[]):
                    # A further turn binds the target again, but does not evaluate the items.
                    turn = ast.For(target, ast.Constant(None), loop, [])
                    self._successors[statement] = self._successors[turn] = [loop[0], following]
                    names = [getattr(call.func, "id", None) for call in _calls(items)]
                    self._link(loop, turn if _ITERATORS.issuperset(names) else None)
                case ast.With(body=inner):
                    self._link(inner, None)

    def _live_before(self, body: list[ast.stmt], live: set[str]) -> set[str]:
        """The variables that may be read again, by the usual backward pass."""
        for statement in reversed(body):
            after = set() if isinstance(statement, ast.Return) else live
            match statement:
                case ast.If(test=test, body=then, orelse=otherwise):
                    branches = self._live_before(then, live) | self._live_before(otherwise, live)
                    live = branches | _read_names(test)
                case ast.For(iter=items, body=loop, orelse=[]):
                    again = live | self._live_before(loop, live) | _read_names(statement.target)
                    live = again | self._live_before(loop, again) | _read_names(items)
                case ast.With(items=contexts, body=inner):
                    # A context may swallow an exception, and so skip an assignment.
                    inside = self._live_before(inner, live)
                    live = live.union(inside, *map(_read_names, contexts))
                case _ if isinstance(statement, _SIMPLE):
                    self._live_after[statement] = after
                    live = (after - _assigned(statement)) | _read_names(statement)
                case _ if any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(statement)):
                    live = self._all_names
                case _:
                    live = live | _read_names(statement)
        return live


def _head_of(statement: ast.stmt) -> ast.AST | None:
    """The part that is evaluated first and in any case."""
    match statement:
        case ast.If(test=head) | ast.For(iter=head, orelse=[]):
            return head
    return statement if isinstance(statement, _SIMPLE) else None


def _only_binds_others(statement: ast.stmt, variable: str) -> bool:
    match statement:
        case ast.If() | ast.Expr(value=ast.Constant()):
            targets = []
        case ast.For(target=target) | ast.AnnAssign(target=target):
            targets = [target]
        case ast.Assign():
            targets = statement.targets
        case _:
            return False
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    return all(isinstance(part, ast.Name) and part.id != variable for part in parts)


def _assigned(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets=targets):
            return {target.id for target in targets if isinstance(target, ast.Name)}
        case ast.AugAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))


def _all_reads(node: ast.AST) -> Iterator[ast.Name]:
    updated = [inner.target for inner in ast.walk(node) if isinstance(inner, ast.AugAssign)]
    return (name for name in _names(node) if not isinstance(name.ctx, ast.Store) or name in updated)


def _reads(node: ast.AST, variable: str) -> list[ast.Name]:
    return [name for name in _all_reads(node) if name.id == variable]


def _read_names(node: ast.AST) -> set[str]:
    return {name.id for name in _all_reads(node)}


def _calls(node: ast.AST) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def _conditionals(node: ast.AST) -> Iterable[ast.AST]:
    kinds = ast.BoolOp, ast.IfExp, ast.Compare
    return (inner for inner in ast.walk(node) if isinstance(inner, kinds))


def _holds(node: ast.AST, inner: ast.AST) -> bool:
    return any(other is inner for other in ast.walk(node))
