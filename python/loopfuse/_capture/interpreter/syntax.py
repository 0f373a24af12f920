"""Runs the statements of a step. What it cannot follow, it refuses before it has any effect."""

import ast
import collections.abc
import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from loopfuse._capture.interpreter import (
    branches,
    containers,
    managers,
    objects,
    operators,
    patterns,
    selections,
)
from loopfuse._capture.interpreter.expressions import ExpressionWalker
from loopfuse._capture.interpreter.iteration import (
    iterate,
    plain,
)
from loopfuse._capture.interpreter.values import Generator
from loopfuse._capture.tracing.recorder import ShapeFromValues
from loopfuse._capture.tracing.scope import Scope
from loopfuse._capture.tracing.world import World
from loopfuse._errors import HoldsLongerLoop, Refusal, StepRaised
from loopfuse._plan.places import MISSING
from loopfuse._plan.scalars import varies
from loopfuse._source import names

MAX_STATEMENTS = 30_000  # keeps a recording to about a second
ALWAYS_UNROLLED = 8  # an inner loop may be this long, or as long as the outer one


@dataclass
class Jump:
    """How a block ended early."""

    statement: ast.Return | ast.Break | ast.Continue
    value: Any = None


Ending = type[ast.Return] | type[ast.Continue]
_Yields = collections.abc.Generator[Any, None, Jump | None]


class SyntaxWalker(ExpressionWalker):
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


def _value_at_end(jump: Jump | None, ending: Ending | None) -> Any:
    if jump is not None and type(jump.statement) is not ending:
        raise Refusal(
            "a branch that is taken at some steps only leaves a loop, a `with` or a `try`",
            "put the rest of the block under `else`",
        )
    return None if jump is None else jump.value
