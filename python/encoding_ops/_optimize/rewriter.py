"""Rewrites a method so that its calls and additions can pass a deferred batch norm along.

    out = self.bn2(out)                 out = hold(call(self.bn2, out), self, "downsample")
    identity = self.downsample(x)       identity = call(self.downsample, force(x))
    out += identity                     out = add_in_place(out, identity)
    return self.relu(out)               return finish(call(self.relu, out))

All else stays as it was written, control flow included.
"""

import ast
import copy
from typing import TypeVar, cast

from encoding_ops._optimize.layers import ACTIVATION_NAMES
from encoding_ops._optimize.lifetimes import SCOPES, Lifetimes, Wait
from encoding_ops._optimize.substitutes import SUBSTITUTED_NAMES

_Node = TypeVar("_Node", bound=ast.AST)


def helper_name(helper: str) -> str:
    return f"_encoding_ops_{helper}"


class Rewriter:
    def __init__(self, method: ast.FunctionDef, owner: type, fuses: bool) -> None:
        self._method = method
        self._lifetimes = Lifetimes(method, owner)
        self._fuses = fuses
        self._statement: ast.stmt = method
        self.helpers_used: set[str] = set()
        # The variables that may hold a Deferred. The first argument of a forward is one.
        parameters = [argument.arg for argument in method.args.args[1:2]]
        self.input = parameters[0] if fuses and parameters and method.name == "forward" else None
        self._carriers: set[str | None] = set()
        assignments = [node for node in ast.walk(method) if isinstance(node, ast.Assign)]
        found = {self.input}
        for _ in range(len(assignments) + 1):
            found |= {_variable_set_by(node) for node in assignments if self._is_chain(node.value)}
            if self._carriers == (carriers := found - {None, *self._lifetimes.escaping}):
                break
            self._carriers = carriers

    def rewrite(self) -> list[ast.stmt]:
        body = self._block(self._method.body, may_return_deferred=True)
        if self.input is not None:
            given = ast.copy_location(ast.Name(self.input, ast.Load()), body[0])
            if (received := self._kept_in(self.input, given, self._method)) is not given:
                body.insert(0, _assign(self.input, received, body[0]))
        return [self._leave_to_dynamo(), *body]

    def _leave_to_dynamo(self) -> ast.stmt:
        """After a graph break it runs some frames eagerly, and would then compile our helpers."""
        signature = self._method.args
        arguments = [argument.arg for argument in signature.args]
        arguments += [f"*{signature.vararg.arg}"] if signature.vararg else []
        arguments += [f"{argument.arg}={argument.arg}" for argument in signature.kwonlyargs]
        arguments += [f"**{signature.kwarg.arg}"] if signature.kwarg else []
        names = map(helper_name, ("is_compiling", "dynamo_callback", "original"))
        source = "if {}() or {}(): return {}({})".format(*names, ", ".join(arguments))
        [statement] = ast.parse(source).body
        for node in ast.walk(statement):
            ast.copy_location(node, self._method.body[0])
        return statement

    # The analysis knows nodes by identity, so these build new ones and change none.

    def _block(self, body: list[ast.stmt], may_return_deferred: bool) -> list[ast.stmt]:
        return [self._rewrite_statement(statement, may_return_deferred) for statement in body]

    def _rewrite_statement(self, node: ast.stmt, may_return_deferred: bool) -> ast.stmt:
        self._statement = node
        variable = _variable_set_by(node)
        match node:
            case ast.Assign(value=value) if variable and self._is_chain(value):
                return _assign(variable, self._kept_in(variable, self._chain(value), node), node)
            case ast.AugAssign(target=ast.Name() as target, op=ast.Add(), value=value) if (
                target.id in self._carriers
            ):
                total = self._helper("add_in_place", node, self._chain(target), self._chain(value))
                return _assign(target.id, self._kept_in(target.id, total, node), node)
            case ast.Return(value=value) if value and may_return_deferred and self._is_chain(value):
                finished = self._helper("finish", value, self._chain(value))
                return ast.copy_location(ast.Return(finished), node)
            case ast.If() | ast.For(orelse=[]) | ast.With():
                rewritten: ast.stmt = self._plain(node, skip=("body", "orelse"))
                # A context must still be open when the norm runs.
                may_return_deferred &= not isinstance(node, ast.With)
                for field in {"body", "orelse"}.intersection(node._fields):
                    inner = self._block(getattr(node, field), may_return_deferred)
                    setattr(rewritten, field, inner)
                return rewritten
        return self._plain(node)

    def _kept_in(self, variable: str, value: ast.expr, statement: ast.stmt) -> ast.expr:
        is_carrier = variable in self._carriers
        wait = self._lifetimes.wait_after(statement, variable) if is_carrier else None
        return self._able_to(wait, value)

    def _able_to(self, wait: Wait, value: ast.expr) -> ast.expr:
        if wait is None:
            return self._helper("force", value, value)
        owner = ast.Name(self._method.args.args[0].arg, ast.Load())
        children = map(ast.Constant, sorted(wait))
        return self._helper("hold", value, value, owner, *children) if wait else value

    def _is_chain(self, node: ast.expr) -> bool:
        """Whether ``_chain`` may make it give a Deferred."""
        match node:
            case ast.Name(id=name):
                return name in self._carriers
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._is_chain(left) or self._is_chain(right)
            case ast.Call():
                return self._calls_a_layer(node) or self._calls_an_activation(node)
        return False

    def _calls_a_layer(self, node: ast.Call) -> bool:
        if not self._fuses or node.keywords or len(node.args) != 1:
            return False
        is_variable = isinstance(node.func, ast.Name) and node.func.id in self._lifetimes.locals
        is_child = self._lifetimes.child_called_by(node) is not None
        return (is_variable or is_child) and not isinstance(node.args[0], ast.Starred)

    def _calls_an_activation(self, node: ast.Call) -> bool:
        if _called_name(node) not in ACTIVATION_NAMES or not node.args:
            return False
        settings = [node.func, *node.args[1:], *(keyword.value for keyword in node.keywords)]
        return self._is_chain(node.args[0]) and not any(
            isinstance(inner, ast.Call) for setting in settings for inner in ast.walk(setting)
        )

    def _chain(self, node: ast.expr) -> ast.expr:
        """The expression, for a place that takes a Deferred."""
        if not self._is_chain(node):
            return self._plain(node)
        match node:
            case ast.BinOp(left=left, right=right):
                first = self._able_to(self._lifetimes.wait_for(right), self._chain(left))
                return self._helper("add", node, first, self._chain(right))
            case ast.Call(func=callee, args=[first, *rest]):
                helper = "call" if self._calls_a_layer(node) else "call_function"
                arguments = self._plain(callee), self._chain(first), *map(self._plain, rest)
                call = self._helper(helper, node, *arguments)
                call.keywords = [self._plain(keyword) for keyword in node.keywords]
                return call
        assert isinstance(node, ast.Name)
        read = ast.copy_location(ast.Name(node.id, ast.Load()), node)
        is_last = self._lifetimes.is_last_read(self._statement, node)
        return read if is_last else self._helper("force", node, read)

    def _plain(self, node: _Node, skip: tuple[str, ...] = ()) -> _Node:
        """The node, for a place that takes only what the method's author expected."""
        return cast(_Node, self._forced(node, skip))

    def _forced(self, node: object, skip: tuple[str, ...] = ()) -> object:
        match node:
            case list():
                return [self._forced(item) for item in node]
            case ast.Name(id=name, ctx=ast.Load()) if name in self._carriers:
                return self._helper("force", node, node)
            case ast.Call() | ast.BinOp() if self._is_chain(node):
                return self._helper("force", node, self._chain(node))
            case ast.AugAssign(target=ast.Name(id=name)) if name in self._carriers:
                forced = self._helper("force", node, ast.Name(name, ast.Load()))
                update = ast.AugAssign(node.target, node.op, self._plain(node.value))
                both = [_assign(name, forced, node), ast.copy_location(update, node)]
                return ast.copy_location(ast.If(ast.Constant(True), both, []), node)
        if not isinstance(node, ast.AST) or isinstance(node, (*SCOPES, ast.pattern)):
            return node
        rewritten = copy.copy(node)
        for field, value in ast.iter_fields(node):
            if field not in skip:
                setattr(rewritten, field, self._forced(value))
        if isinstance(rewritten, ast.Call) and _called_name(rewritten) in SUBSTITUTED_NAMES:
            rewritten.func = self._helper("substitute", rewritten, rewritten.func)
        return rewritten

    def _helper(self, helper: str, place: ast.AST, *arguments: ast.expr) -> ast.Call:
        self.helpers_used.add(helper)
        call = ast.Call(ast.Name(helper_name(helper), ast.Load()), list(arguments), [])
        return ast.copy_location(call, place)


def _variable_set_by(node: ast.AST) -> str | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _called_name(node: ast.Call) -> str | None:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None)


def _assign(variable: str, value: ast.expr, place: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(variable, ast.Store())], value), place)
