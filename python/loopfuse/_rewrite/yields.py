"""Joins a loop that yields to the loop that takes its items, so that a step of each makes one step.

The recorded step calls the consumer's body where the generator yields. So nothing runs ahead, and
all effects keep their order. These trees are only ever interpreted; Python runs the originals.
"""

import ast
import copy
import functools
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

from loopfuse._plan.site import Site
from loopfuse._rewrite import trees
from loopfuse._source import names
from loopfuse._source.definitions import compile_quietly, declare_definition
from loopfuse._source.origins import CONSUME

_HAND_OVER = f"if {CONSUME}(_): return True"  # it says whether the consumer leaves its loop
_HAND_OVER_OR_YIELD = f"""
if {CONSUME} is None: yield
elif {CONSUME}(_): return True
"""


class _HandOver(ast.NodeTransformer):
    def __init__(self, template: str) -> None:
        self._template, self.has_yield = template, False

    def visit(self, node: ast.AST) -> Any:
        # A generator's handlers never see what the consumer raises.
        if isinstance(node, (*names.SCOPES, ast.Try)):
            return node
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield)):
            return self.generic_visit(node)
        self.has_yield = True
        (statement,) = trees.statements(self._template, node)
        call = next(part for part in ast.walk(statement) if isinstance(part, ast.Call))
        call.args = [node.value.value or ast.copy_location(ast.Constant(None), node)]
        return statement


@functools.cache
def with_consumer(site: Site) -> Site | None:
    """The site as it is recorded, with the variable CONSUME. None if its loop does not yield."""
    assert not callable(site.loop)
    if not any(isinstance(node, ast.Yield) for node in names.walk_scope(site.loop)):
        return None
    loop = _HandOver(_HAND_OVER_OR_YIELD).visit(copy.deepcopy(site.loop))
    return replace(
        site, loop=loop, local_names=site.local_names | {CONSUME}, live=site.live | {CONSUME}
    )


class _JumpsAsReturns(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_in_inner_loop = False

    def visit(self, node: ast.AST) -> Any:
        is_jump = isinstance(node, ast.Break | ast.Continue) and not self._is_in_inner_loop
        if is_jump or isinstance(node, ast.Return):
            return trees.statements(f"return {not isinstance(node, ast.Continue)}", node)[0]
        if isinstance(node, ast.For | ast.While):
            node.orelse = [self.visit(statement) for statement in node.orelse]
            outer, self._is_in_inner_loop = self._is_in_inner_loop, True
            node.body = [self.visit(statement) for statement in node.body]
            self._is_in_inner_loop = outer
            return node
        return node if isinstance(node, names.SCOPES) else self.generic_visit(node)


class Body(NamedTuple):
    """A consumer's step as a function of the item. What outlasts the step is a free variable."""

    code: CodeType
    assigned: frozenset[str]
    yields: bool  # then CONSUME is free too


@functools.cache
def body_of(site: Site) -> Body | None:
    loop = copy.deepcopy(site.loop)
    assert isinstance(loop, ast.For)
    used = names.names_in([loop.target, *loop.body])
    if "super" in used:  # it would look for the arguments of the consumer's function
        return None
    assigned = names.assigned_in([loop.target, *loop.body])
    free = (used | assigned) & site.local_names & site.live
    hand_over = _HandOver(_HAND_OVER)
    steps = [hand_over.visit(_JumpsAsReturns().visit(statement)) for statement in loop.body]
    free |= {CONSUME} if hand_over.has_yield else set()

    (function,) = trees.statements(f"def {CONSUME}(_lf_item): _ = _lf_item", loop)
    function.name = site.place.function.rpartition(".")[2]  # for log records
    function.body[0].targets = [loop.target]
    declarations = ast.Nonlocal(list(free)), ast.Global(list(assigned - site.local_names))
    function.body += [*(ast.copy_location(each, loop) for each in declarations), *steps]

    variables = "".join(f"{name}, " for name in sorted(free))
    stub = trees.statements(f"def _({variables}):\n  def {CONSUME}(): ({variables})", loop)
    module = compile_quietly(stub, site.place.line.file, 0)
    code = trees.inner_code(trees.inner_code(module, "_"), CONSUME)
    declare_definition(code, function)
    return Body(code, frozenset(assigned & free), hand_over.has_yield)
