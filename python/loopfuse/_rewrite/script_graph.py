"""Writes a TorchScript graph as a Python function, whose loops can then be fused like any other.

The graph is read, and not the source that it came from: that may have changed, may be missing, or
may ask `is_scripting()`. Each value becomes a variable, and each node a statement at its own line.
"""

import ast
import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from loopfuse._errors import Place
from loopfuse._rewrite.script_nodes import (
    NAMESPACE,
    Untranslatable,
    expression_of,
    is_subscript,
    takes_everything,
)
from loopfuse._rewrite.script_overflow import has_growing_integer, has_large_factor
from loopfuse._rewrite.unreachable import SOURCE_RANGE
from loopfuse._source.definitions import compile_quietly, declare_definition
from loopfuse._source.parsing import parse

_ENDLESS = 2**63 - 1  # the trip count of a `while`


def _is_assigned_to(view: Any, following: Any) -> bool:
    """Whether the two nodes are `x[i] = y`."""
    if not is_subscript(view) or following is None or following.kind() != "aten::copy_":
        return False
    is_target = following.inputsAt(0) == view.output() and len(view.output().uses()) == 1
    return is_target and not following.output().uses()


class _Writer:
    def __init__(self, place: Place) -> None:
        self._file = place.line.file
        self._line = place.line.number
        self._depth = 1
        self._names: dict[int, str] = {}  # of values that have no variable of their own
        self._targets: set[int] = set()  # subscripts that are only assigned to
        self.statements: list[tuple[str, int]] = []  # with their lines in the user's file
        self.namespace: dict[str, Any] = NAMESPACE | {"__name__": "__torch__"}

    def name(self, value: Any) -> str:
        """Reports show it, so it starts with the user's own name, if that is plain."""
        stem = value.debugName().partition(".")[0]
        stem = stem if re.fullmatch(r"[A-Za-z]\w*", stem, re.ASCII) else "value"
        return self._names.get(value.unique(), f"{stem}_{value.unique()}")

    def constant(self, value: Any) -> str:
        if type(value) is list:  # a graph has such constants only if it never edits them
            return f"[{', '.join(map(self.constant, value))}]"
        if value is None or type(value) in (bool, int, str):
            return f"({value!r})"
        if type(value) is float and math.isfinite(value):
            return f"({value!r})"
        name = f"_constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def write(self, statement: str) -> None:
        self.statements.append(("    " * self._depth + statement, self._line))

    @contextlib.contextmanager
    def _under(self, heading: str) -> Iterator[None]:
        self.write(heading)
        self._depth += 1
        count = len(self.statements)
        yield
        if len(self.statements) == count:
            self.write("pass")
        self._depth -= 1

    def _assign(self, targets: list[Any], values: list[Any]) -> None:
        pairs = zip(map(self.name, targets), map(self.name, values), strict=True)
        if changes := [(target, value) for target, value in pairs if target != value]:
            left, right = zip(*changes, strict=True)
            self.write(f"{', '.join(left)} = {', '.join(right)}")

    def block(self, block: Any) -> None:
        nodes = list(block.nodes())
        for node, following in itertools.zip_longest(nodes, nodes[1:]):
            found = SOURCE_RANGE.search(node.sourceRange())
            if found and found[1] == self._file:
                self._line = int(found[2])
            if _is_assigned_to(node, following):
                self._names[node.output().unique()] = self._expression(node)
                self._targets.add(node.output().unique())
            else:
                self._node(node)

    def _expression(self, node: Any) -> str:
        return expression_of(node, [self.name(value) for value in node.inputs()], self.constant)

    def _node(self, node: Any) -> None:
        kind, results = node.kind(), list(node.outputs())
        operands = [self.name(value) for value in node.inputs()]
        if kind == "prim::GetAttr":  # its value is passed in
            return
        if has_large_factor(node) or (kind == "prim::Loop" and has_growing_integer(node)):
            raise Untranslatable("an integer that may overflow")
        if kind == "prim::Loop":
            self._loop(node)
        elif kind == "prim::If":
            self._branch(node)
        elif kind in ("prim::Constant", "prim::Uninitialized"):
            self._define(node)
        elif kind == "prim::RaiseException":
            self.write(f"raise torch.jit.Error({operands[0]})")
        elif kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            self.write(f"[{', '.join(map(self.name, results))}] = {operands[0]}")
        elif kind in ("aten::append", "aten::add_") and results[0].type().kind() == "ListType":
            self._names[results[0].unique()] = operands[0]
            self.write(f"{operands[0]}.{'append' if 'append' in kind else 'extend'}({operands[1]})")
        elif kind == "aten::_set_item":
            self.write(self._expression(node))
        elif takes_everything(node):
            self._names[results[0].unique()] = operands[0]
        elif kind == "aten::copy_" and node.inputsAt(0).unique() in self._targets:
            self.write(f"{operands[0]} = {operands[1]}")
        else:
            self.write(f"{', '.join(map(self.name, results)) or '_'} = {self._expression(node)}")

    def _define(self, node: Any) -> None:
        result = node.output()
        if not result.uses():  # as for the functions that have been inlined
            return
        is_object = result.type().kind() in ("FunctionType", "ClassType", "DictType")
        if is_object and node.kind() == "prim::Constant":
            raise Untranslatable(f"a constant of type {result.type()}")
        value = result.toIValue() if node.kind() == "prim::Constant" else None
        self._names[result.unique()] = self.constant(value)

    def _branch(self, node: Any) -> None:
        headings = f"if {self.name(node.input())}:", "else:"
        for heading, block in zip(headings, node.blocks(), strict=True):
            with self._under(heading):
                self.block(block)
                self._assign(list(node.outputs()), list(block.outputs()))

    def _loop(self, node: Any) -> None:
        (body,) = node.blocks()
        trips, starts, *initial = node.inputs()
        counter, *state = body.inputs()
        goes_on, *following = body.outputs()
        is_while = trips.toIValue() == _ENDLESS and not counter.uses()
        counting = f"for {self.name(counter)} in range({self.name(trips)}):"
        heading = "while True:" if is_while else counting
        self._assign(state, initial)
        with self._under(f"if {self.name(starts)}:"), self._under(heading):
            self.block(body)
            may_stop = goes_on.toIValue() is not True
            if may_stop:  # it may be part of the state, which is about to change
                self.write(f"_goes_on = {self.name(goes_on)}")
            self._assign(state, following)
            if may_stop:
                self.write("if not _goes_on: break")
        self._assign(list(node.outputs()), state)


def translate(graph: Any, parameters: list[Any], place: Place) -> FunctionType:
    """A function of the values in `parameters`, which must include every attribute that is read."""
    writer = _Writer(place)
    writer.block(graph)
    (result,) = graph.outputs()
    writer.write(f"return {writer.name(result)}")
    name = place.function if place.function.isidentifier() else "scripted"
    heading = f"def {name}({', '.join(map(writer.name, parameters))}):", place.line.number
    statements, lines = zip(heading, *writer.statements, strict=True)
    module = parse("\n".join(statements))
    for node in ast.walk(module):
        if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.keyword):
            node.lineno = node.end_lineno = lines[node.lineno - 1]
            node.end_col_offset = max(node.col_offset, node.end_col_offset or 0)
    defined: dict[str, FunctionType] = {}
    exec(compile_quietly(module.body, place.line.file, 0), writer.namespace, defined)
    (function,) = defined.values()
    (definition,) = module.body
    assert isinstance(definition, ast.FunctionDef)
    declare_definition(function.__code__, definition)
    return function
