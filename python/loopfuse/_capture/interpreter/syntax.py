"""Walks the syntax tree of a step. What it cannot follow, it refuses before it has any effect."""

import ast
import collections.abc
import contextlib
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor, nn

from loopfuse._capture.interpreter import (
    branches,
    calls,
    containers,
    managers,
    objects,
    operators,
    patterns,
    selections,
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
    plain,
)
from loopfuse._capture.interpreter.members import own_method
from loopfuse._capture.interpreter.values import Generator, require_number
from loopfuse._capture.tracing.recorder import ShapeFromValues
from loopfuse._capture.tracing.scope import Closure, Scope
from loopfuse._capture.tracing.world import World
from loopfuse._errors import HoldsLongerLoop, Line, Refusal, StepRaised
from loopfuse._plan.places import MISSING
from loopfuse._plan.scalars import Scalar, varies
from loopfuse._source import names

MAX_STATEMENTS = 30_000  # keeps a recording to about a second
ALWAYS_UNROLLED = 8  # an inner loop may be this long, or as long as the outer one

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


@dataclass
class Jump:
    """How a block ended early."""

    statement: ast.Return | ast.Break | ast.Continue
    value: Any = None


Ending = type[ast.Return] | type[ast.Continue]
_Yields = collections.abc.Generator[Any, None, Jump | None]


class SyntaxWalker(Interpreter):
    def __init__(self, world: World, steps: int, trusts_hidden_code: bool) -> None:
        super().__init__(world, trusts_hidden_code)
        self._longest_unroll = max(steps, ALWAYS_UNROLLED)
        self._statements = 0

    def run_block(
        self, block: Sequence[ast.stmt], scope: Scope, ending: Ending | None = None
    ) -> Jump | None:
        """`ending` is the statement that would do the same as reaching the end of the block."""
        for position, statement in enumerate(block):
            self._statements += 1
            if self._statements > MAX_STATEMENTS:
                raise Refusal(
                    f"one step runs more than {MAX_STATEMENTS} statements",
                    "do the plain Python work before the loop",
                )
            if isinstance(statement, ast.If) and ending in names.kinds_in(statement):
                self.mark(statement, scope)
                return self._If(statement, scope, block[position + 1 :], ending)
            try:
                if (jump := self._visit(statement, scope)) is not None:
                    return jump
            except ShapeFromValues:
                if not selections.assigns(self, statement, scope):
                    raise
        return None

    def run_body(self, body: Sequence[ast.stmt], scope: Scope) -> Any:
        jump = self.run_block(body, scope, ast.Return)
        return None if jump is None else jump.value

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

    # Statements

    def _Expr(self, node: ast.Expr, scope: Scope) -> None:
        self.unused.add(node.value)
        self.evaluate(node.value, scope)

    def _Pass(self, node: ast.stmt, scope: Scope) -> None:
        pass

    _Global = _Nonlocal = _Pass

    def _grows_copy(self, name: str, total: ast.expr, scope: Scope) -> bool:
        """Take `ys = ys + [y]` and `ys = (y,) + ys` as additions to a copy of `ys`."""
        match total:
            case ast.BinOp(ast.Name(same), ast.Add(), ast.List([_]) | ast.Tuple([_]) as added):
                in_front = False
            case ast.BinOp(ast.List([_]) | ast.Tuple([_]) as added, ast.Add(), ast.Name(same)):
                in_front = True
            case _:
                return False
        if name != same or name not in scope.unshared or isinstance(added.elts[0], ast.Starred):
            return False
        items = scope.load(name)
        # The empty tuple is one object, which the step's other empty tuples would be taken for.
        if type(items) is not (list if isinstance(added, ast.List) else tuple) or items == ():
            return False
        if not self.world.is_outside(items) or (id(scope.variables), name) in self.world.writes:
            return False
        self.buffers.append(items, self.evaluate(added.elts[0], scope), in_front, copied_to=name)
        return True

    def _Assign(self, node: ast.Assign, scope: Scope) -> None:
        match node.targets:
            case [ast.Name(name)] if self._grows_copy(name, node.value, scope):
                return
        value = self.evaluate(node.value, scope)
        for target in node.targets:
            self.assign(target, value, scope)

    def _AnnAssign(self, node: ast.AnnAssign, scope: Scope) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value, scope), scope)

    def _AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        def updated(old: Any) -> Any:
            amount = self.evaluate(node.value, scope)
            return operators.binary(
                self, operators.BINARY[type(node.op)], old, amount, in_place=True
            )

        match target := node.target:
            case ast.Name(id=name):
                total = ast.BinOp(target, node.op, node.value)
                if not (isinstance(node.value, ast.Tuple) and self._grows_copy(name, total, scope)):
                    scope.store(name, updated(scope.load(name)))
            case ast.Attribute(attr=name):
                owner = self.evaluate(target.value, scope)
                objects.set_attribute(
                    self, owner, name, updated(objects.attribute(self, owner, name))
                )
            case ast.Subscript():
                holder, key = self.evaluate(target.value, scope), self.evaluate(target.slice, scope)
                old = containers.get_item(self, holder, key, target)
                value = updated(old.clone() if self.recorder.is_frozen(old) else old)
                containers.set_item(self, holder, key, value, target)

    def _Delete(self, node: ast.Delete, scope: Scope) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                scope.load(target.id)
                scope.store(target.id, MISSING)
            elif isinstance(target, ast.Subscript):
                holder, key = self.evaluate(target.value, scope), self.evaluate(target.slice, scope)
                containers.delete_item(self, holder, key)
            elif isinstance(target, ast.Attribute):
                objects.delete_attribute(self, self.evaluate(target.value, scope), target.attr)
            else:
                raise Refusal("the step deletes a tuple of names", "leave out the brackets")

    def _Return(self, node: ast.Return, scope: Scope) -> Jump:
        return Jump(node, self.evaluate(node.value, scope))

    def _Break(self, node: ast.Break | ast.Continue, scope: Scope) -> Jump:
        return Jump(node)

    _Continue = _Break

    def _If(
        self,
        node: ast.If,
        scope: Scope,
        rest: Sequence[ast.stmt] = (),
        ending: Ending | None = None,
    ) -> Jump | None:
        """A side that may end the block early takes in its `rest`, so that both sides end it."""
        yes, no = [*node.body, *rest], [*node.orelse, *rest]
        raises = any(
            isinstance(block[-1], ast.Raise) for block in (node.body, node.orelse) if block
        )
        with self.recorder.setting(checking=raises):
            condition = operators.condition(self, self.evaluate(node.test, scope))
        if varies(condition) and node in self.world.hints.masked:
            value = branches.run_both(
                self,
                condition,
                scope,
                lambda: _value_at_end(self.run_block(yes, scope, ending), ending),
                lambda: _value_at_end(self.run_block(no, scope, ending), ending),
            )
            return Jump(ast.Return(), value) if ending is ast.Return else None
        return self.run_block(yes if self.truth(condition, node) else no, scope, ending)

    def _Match(self, node: ast.Match, scope: Scope) -> Jump | None:
        subject = self.evaluate(node.subject, scope)
        for case in node.cases:
            if (captures := patterns.captures_of(self, case.pattern, subject, scope)) is not None:
                for name, value in captures.items():
                    scope.store(name, value)
                if case.guard is None or self.truth(self.evaluate(case.guard, scope)):
                    return self.run_block(case.body, scope)
        return None

    def _Assert(self, node: ast.Assert, scope: Scope) -> None:
        with self.recorder.setting(checking=True):
            if __debug__ and not self._holds(self.evaluate(node.test, scope)):
                raise AssertionError

    def _holds(self, claim: Any) -> bool:
        """Stand-ins of other sizes have made-up values, so then only a launch can tell."""
        if isinstance(claim, Tensor) and claim.numel() == 1 and self.world.axes.all:
            self.recorder.expect(claim.bool())
            return True
        return self.truth(claim)

    def _Raise(self, node: ast.Raise, scope: Scope) -> None:
        if node.exc is None:
            raise Refusal("the step raises an exception again", "put the `try` around the loop")
        error = self.evaluate(node.exc, scope)
        raise self.foresee(self.call(error) if isinstance(error, type) else error)

    def _passes(self, node: ast.For | ast.While, scope: Scope) -> Iterator[None]:
        """Yields whenever the body of an inner loop is to run."""
        if isinstance(node, ast.For):
            steps = iterate(self, self.evaluate(node.iter, scope))
        else:
            steps = iter(lambda: self.truth(self.evaluate(node.test, scope)), False)
        for count, item in enumerate(steps):
            if count >= self._longest_unroll and not isinstance(item, nn.Module):
                raise HoldsLongerLoop(
                    "each step holds a loop that is longer than this one",
                    "write the inner loop as operations on whole tensors",
                )
            if isinstance(node, ast.For):
                self.assign(node.target, item, scope)
            yield

    def _For(self, node: ast.For | ast.While, scope: Scope) -> Jump | None:
        for _ in self._passes(node, scope):
            jump = self.run_block(node.body, scope, ast.Continue)
            if jump is not None and not isinstance(jump.statement, ast.Continue):
                return jump if isinstance(jump.statement, ast.Return) else None
        return self.run_block(node.orelse, scope)

    _While = _For

    def _Try(self, node: ast.Try, scope: Scope) -> Jump | None:
        try:
            jump = self._try_and_handle(node, scope)
        except Exception:
            if (jump := self.run_block(node.finalbody, scope)) is None:
                raise
            return jump
        return self.run_block(node.finalbody, scope) or jump

    def _try_and_handle(self, node: ast.Try, scope: Scope) -> Jump | None:
        try:
            jump = self.run_block(node.body, scope)
        except Exception as error:
            handlers = (h for h in node.handlers if isinstance(error, self._caught(h, scope)))
            if (handler := next(handlers, None)) is None:
                raise
            self.go_on_after(error)
            if handler.name in names.names_in(handler.body):
                raise Refusal(
                    "the step inspects an exception", "leave out the `as` of the `except`"
                ) from None
            if handler.name:  # which Python unbinds
                scope.store(handler.name, MISSING)
            return self.run_block(handler.body, scope)
        return jump or self.run_block(node.orelse, scope)

    def _caught(self, handler: ast.ExceptHandler, scope: Scope) -> Any:
        return plain(self, self.evaluate(handler.type, scope)) or Exception

    @contextlib.contextmanager
    def _entered(self, node: ast.With, scope: Scope) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for item in node.items:
                manager = self.evaluate(item.context_expr, scope)
                value = stack.enter_context(managers.entered(self, manager))
                if item.optional_vars is not None:
                    if value is MISSING:
                        raise Refusal("`with ... as` is not fused", "leave out the `as`")
                    self.assign(item.optional_vars, value, scope)
            yield

    def _With(self, node: ast.With, scope: Scope) -> Jump | None:
        with self._entered(node, scope):
            return self.run_block(node.body, scope)
        return None  # after `contextlib.suppress`

    def generator(self, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]:
        generator = Generator()
        generator.items = self._generate(body, scope, generator)
        return generator

    def _generate(self, block: Sequence[ast.stmt], scope: Scope, owner: Generator) -> _Yields:
        """As `run_block`."""
        for node in block:
            if isinstance(node, ast.FunctionDef) or not names.yields(node):
                jump = self.run_block([node], scope)
            else:
                jump = yield from self._yielding(node, scope, owner)
            if jump is not None:
                return jump
        return None

    def _yielding(self, node: ast.stmt, scope: Scope, owner: Generator) -> _Yields:
        def run(block: Sequence[ast.stmt]) -> _Yields:
            return self._generate(block, scope, owner)

        match node:
            case ast.Expr(ast.Yield(value)):
                yield self.evaluate(value, scope)
            case ast.Expr(ast.YieldFrom(value)):
                yield from iterate(self, self.evaluate(value, scope))
            case ast.If(test, body, orelse):
                return (yield from run(body if self.truth(self.evaluate(test, scope)) else orelse))
            case ast.For() | ast.While():
                for _ in self._passes(node, scope):
                    jump = yield from run(node.body)
                    if jump is not None and not isinstance(jump.statement, ast.Continue):
                        return jump if isinstance(jump.statement, ast.Return) else None
                return (yield from run(node.orelse))
            # Any other generator may be dropped at its `yield`, and so end at any time.
            case ast.With(_, body) if owner.is_manager:
                with self._entered(node, scope):
                    return (yield from run(body))
            case ast.Try(body, _, orelse, finalbody) if owner.is_manager:
                with managers.without_errors(self):
                    jump = (yield from run(body)) or (yield from run(orelse))
                return self.run_block(finalbody, scope) or jump
            case _:
                raise Refusal(
                    "the step calls a generator that yields inside a `try`, a `with` or a value",
                    "have that function return a list",
                )
        return None

    def _loaded_module(self, name: str, scope: Scope) -> Any:
        name = importlib.util.resolve_name(name, scope.module.get("__package__"))
        if name not in sys.modules:
            raise StepRaised(
                f"the step imports {name} for the first time", "import it before the loop"
            )
        return sys.modules[name]

    def _Import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            module, top = self._loaded_module(alias.name, scope), alias.name.partition(".")[0]
            scope.store(alias.asname or top, module if alias.asname else sys.modules[top])

    def _ImportFrom(self, node: ast.ImportFrom, scope: Scope) -> None:
        module = self._loaded_module("." * node.level + (node.module or ""), scope)
        for alias in node.names:
            scope.store(alias.asname or alias.name, objects.attribute(self, module, alias.name))

    def _FunctionDef(self, node: ast.FunctionDef, scope: Scope) -> None:
        decorators = [self.evaluate(decorator, scope) for decorator in node.decorator_list]
        function = self._Lambda(node, scope)
        for decorator in reversed(decorators):
            function = self.call(decorator, function)
        scope.store(node.name, function)

    # Expressions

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


def _value_at_end(jump: Jump | None, ending: Ending | None) -> Any:
    if jump is not None and type(jump.statement) is not ending:
        raise Refusal(
            "a branch that is taken at some steps only leaves a loop, a `with` or a `try`",
            "put the rest of the block under `else`",
        )
    return None if jump is None else jump.value
