"""Evaluates the expressions of a step. syntax.py adds the statements."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Size

from loopfuse._capture.interpreter import (
    branches,
    calls,
    containers,
    objects,
    operators,
    sets,
    tensors,
    text,
)
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import (
    group_starred,
    items_of,
    iterate,
    key_of,
)
from loopfuse._capture.interpreter.members import own_method
from loopfuse._capture.interpreter.values import require_number
from loopfuse._capture.tracing.scope import Closure, Scope
from loopfuse._errors import Line, Refusal
from loopfuse._plan.places import MISSING
from loopfuse._plan.scalars import Scalar, varies

_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONVERSIONS = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


class ExpressionWalker(Interpreter):
    def evaluate(self, node: ast.expr | None, scope: Scope) -> Any:
        value = None if node is None else self._visit(node, scope)
        is_held = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        if is_held and self.buffers.mask is not None and isinstance(value, Iterator):
            raise Refusal(
                "an iterator advances at some steps only", "make a list of it before the branch"
            )
        return value

    def _visit(self, node: ast.stmt | ast.expr, scope: Scope) -> Any:
        self.mark(node, scope)
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise Refusal(
                f"Python's `{type(node).__name__.lower()}` is not fused", _advice_on_syntax(node)
            )
        return method(node, scope)

    def mark(self, node: ast.stmt | ast.expr, scope: Scope) -> None:
        if scope.file:  # errors and generated code name the user's lines, not a library's
            self.recorder.line = Line(scope.file, node.lineno)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def truth(self, value: Any, branch: Any = None) -> bool:
        return bool(self.world.assume(operators.condition(self, value), branch))

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                scope.store(name, value)
            case ast.Attribute(attr=name):
                objects.set_attribute(self, self.evaluate(target.value, scope), name, value)
            case ast.Subscript():
                holder = self.evaluate(target.value, scope)
                containers.set_item(self, holder, self.evaluate(target.slice, scope), value, target)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                values = list(iterate(self, value))
                group_starred(values, [isinstance(t, ast.Starred) for t in targets])
                for part, item in zip(targets, values, strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item, scope)

    def _Lambda(self, node: ast.Lambda | ast.FunctionDef, scope: Scope) -> Any:
        arguments = node.args
        defaults = tuple(self.evaluate(default, scope) for default in arguments.defaults)
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        keywords = {name.arg: self.evaluate(default, scope) for name, default in pairs if default}
        return Closure(node, scope, defaults, keywords)

    def _Constant(self, node: ast.Constant, scope: Scope) -> Any:
        return node.value

    def _Name(self, node: ast.Name, scope: Scope) -> Any:
        return scope.load(node.id)

    def _NamedExpr(self, node: ast.NamedExpr, scope: Scope) -> Any:
        value = self.evaluate(node.value, scope)
        scope.store(node.target.id, value)
        return value

    def _Attribute(self, node: ast.Attribute, scope: Scope) -> Any:
        value = objects.attribute(self, self.evaluate(node.value, scope), node.attr)
        return self.world.axes.real(value) if isinstance(value, Size) else value

    def _Subscript(self, node: ast.Subscript, scope: Scope) -> Any:
        holder = self.evaluate(node.value, scope)
        return containers.get_item(self, holder, self.evaluate(node.slice, scope), node)

    def _Slice(self, node: ast.Slice, scope: Scope) -> slice:
        return slice(*(self.evaluate(part, scope) for part in (node.lower, node.upper, node.step)))

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += iterate(self, self.evaluate(node.value, scope))
            else:
                values.append(self.evaluate(node, scope))
        return values

    def _List(self, node: ast.List, scope: Scope) -> Any:
        return self.world.made(self._spread(node.elts, scope))

    def _Tuple(self, node: ast.Tuple, scope: Scope) -> tuple[Any, ...]:
        return tuple(self._spread(node.elts, scope))

    def _Set(self, node: ast.Set, scope: Scope) -> set[Any]:
        return sets.make(self, self._spread(node.elts, scope))

    def _SetComp(self, node: ast.SetComp, scope: Scope) -> set[Any]:
        return sets.make(self, self._GeneratorExp(node, scope))

    def _Dict(self, node: ast.Dict, scope: Scope) -> dict[Any, Any]:
        result: dict[Any, Any] = self.world.made({})
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                result.update(items_of(self, self.evaluate(value, scope)))
            else:
                name = key_of(self, self.evaluate(key, scope))
                result[name] = self.evaluate(value, scope)
        return result

    def _Call(self, node: ast.Call, scope: Scope) -> Any:
        function, args = self.evaluate(node.func, scope), self._spread(node.args, scope)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            for name, item in [(keyword.arg, value)] if keyword.arg else items_of(self, value):
                if name in kwargs:
                    raise TypeError(f"multiple values for {name}")
                kwargs[name] = item
        if function is super and not args:
            args = [scope.load("__class__"), scope.first_argument()]
        self.mark(node, scope)
        result = calls.call(self, function, tuple(args), kwargs, node)
        self.mark(node, scope)
        return result

    def _BinOp(self, node: ast.BinOp, scope: Scope) -> Any:
        left, right = self.evaluate(node.left, scope), self.evaluate(node.right, scope)
        return operators.binary(self, operators.BINARY[type(node.op)], left, right)

    def _UnaryOp(self, node: ast.UnaryOp, scope: Scope) -> Any:
        operand = self.evaluate(node.operand, scope)
        if isinstance(node.op, ast.Not):
            return self.world.compute(operator.not_, operators.condition(self, operand))
        if isinstance(operand, Scalar):
            return self.world.compute(_UNARY[type(node.op)], operand)
        function = _UNARY[type(node.op)]
        if (method := own_method(self, operand, f"__{function.__name__}__")) is not MISSING:
            return self.call(method)
        return tensors.call_native(self, function, (operand,), {})

    def _BoolOp(self, node: ast.BoolOp, scope: Scope) -> Any:
        return self._combine(node, self.evaluate(node.values[0], scope), node.values[1:], scope)

    def _combine(self, node: ast.BoolOp, value: Any, rest: list[ast.expr], scope: Scope) -> Any:
        if not rest:
            return value
        stops_on = isinstance(node.op, ast.Or)
        if varies(value) and operators.is_index_arithmetic(rest[0]):
            combine = operators.either if stops_on else operators.both
            before = self.effects()
            other = require_number(self.evaluate(rest[0], scope))
            if self.effects() != before:
                raise Refusal(
                    "a condition with side effects is tested at some steps only",
                    "evaluate each part into a variable before the `if`",
                )
            return self._combine(node, self.world.compute(combine, value, other), rest[1:], scope)

        def go_on() -> Any:
            return self._combine(node, self.evaluate(rest[0], scope), rest[1:], scope)

        return branches.short_circuit(self, node, scope, value, stops_on, go_on)

    def _Compare(self, node: ast.Compare, scope: Scope) -> Any:
        return self._compare_from(0, self.evaluate(node.left, scope), node, scope)

    def _compare_from(self, position: int, left: Any, node: ast.Compare, scope: Scope) -> Any:
        kind, right = node.ops[position], self.evaluate(node.comparators[position], scope)
        result: Any
        if isinstance(kind, ast.Is | ast.IsNot):
            result = operators.identical(self, left, right) == isinstance(kind, ast.Is)
        elif isinstance(kind, ast.In | ast.NotIn):
            result = containers.contains(self, right, left)
            if isinstance(kind, ast.NotIn):
                result = self.world.compute(operator.not_, result)
        else:
            result = operators.compare(self, _COMPARISONS[type(kind)], left, right)
        if position + 1 == len(node.ops):
            return result
        go_on = functools.partial(self._compare_from, position + 1, right, node, scope)
        return branches.short_circuit(self, node, scope, result, False, go_on)

    def _IfExp(self, node: ast.IfExp, scope: Scope) -> Any:
        condition = operators.condition(self, self.evaluate(node.test, scope))
        if varies(condition) and node in self.world.hints.masked:
            return branches.run_both(
                self,
                condition,
                scope,
                lambda: self.evaluate(node.body, scope),
                lambda: self.evaluate(node.orelse, scope),
            )
        return self.evaluate(node.body if self.truth(condition, node) else node.orelse, scope)

    def _JoinedStr(self, node: ast.JoinedStr, scope: Scope) -> Any:
        return text.compute(self, "".join, [[self.evaluate(part, scope) for part in node.values]])

    def _FormattedValue(self, node: ast.FormattedValue, scope: Scope) -> Any:
        value = self.evaluate(node.value, scope)
        if node.conversion in _CONVERSIONS:
            value = text.compute(self, _CONVERSIONS[node.conversion], [value])
        return text.formatted(self, value, self.evaluate(node.format_spec, scope) or "")

    def _comprehend(self, clauses: Sequence[ast.comprehension], scope: Scope) -> Iterator[Scope]:
        """The comprehension's own scope, once for each element."""
        inner = scope.for_comprehension(clauses)

        def expand(depth: int, source: Any) -> Iterator[Scope]:
            for item in iterate(self, source):
                self.assign(clauses[depth].target, item, inner)
                if not all(self.truth(self.evaluate(test, inner)) for test in clauses[depth].ifs):
                    continue
                if depth + 1 == len(clauses):
                    yield inner
                else:
                    yield from expand(depth + 1, self.evaluate(clauses[depth + 1].iter, inner))

        return expand(0, self.evaluate(clauses[0].iter, scope))

    def _GeneratorExp(
        self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp, scope: Scope
    ) -> Iterator[Any]:
        return (
            self.evaluate(node.elt, inner) for inner in self._comprehend(node.generators, scope)
        )

    def _ListComp(self, node: ast.ListComp, scope: Scope) -> Any:
        return self.world.made(list(self._GeneratorExp(node, scope)))

    def _DictComp(self, node: ast.DictComp, scope: Scope) -> Any:
        entries = {
            key_of(self, self.evaluate(node.key, inner)): self.evaluate(node.value, inner)
            for inner in self._comprehend(node.generators, scope)
        }
        return self.world.made(entries)


def _advice_on_syntax(node: ast.AST) -> str:
    if isinstance(node, ast.Yield | ast.YieldFrom):
        return "append the values to a list, and return that"
    return "move that statement out of the loop"
