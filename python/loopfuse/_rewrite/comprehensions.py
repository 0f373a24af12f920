"""Writes a list comprehension or a generator expression as a function with a loop."""

import ast
import copy
from typing import Any

from loopfuse._rewrite import trees
from loopfuse._source import names

Comprehension = ast.ListComp | ast.GeneratorExp
ITEMS = "_lf_items"  # the function's argument: what the first clause runs over


def inner_parts(node: Comprehension) -> list[ast.expr]:
    """All but the first iterable, which belongs to the scope around."""
    clauses = node.generators
    tests = [test for clause in clauses for test in clause.ifs]
    targets = [clause.target for clause in clauses]
    return [node.elt, *tests, *targets, *(clause.iter for clause in clauses[1:])]


def rebound_in(node: Comprehension) -> list[str]:
    """The variables that `:=` assigns."""
    targets = [clause.target for clause in node.generators]
    return sorted(names.assigned_in(inner_parts(node)) - names.assigned_in(targets))


def may_hold_state(element: ast.expr) -> bool:
    return any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(element))


def can_move(node: Comprehension, statement: ast.stmt) -> bool:
    """Whether it means the same in a function that is defined before the statement."""
    if "super" in names.names_in(inner_parts(node)):
        return False
    if any(isinstance(part, ast.Await) for part in ast.walk(node)):
        return False
    return not any(
        node in ast.walk(other) and node not in ast.walk(other.generators[0].iter)
        for other in names.walk_scope(statement)
        if isinstance(other, names.COMPREHENSIONS) and other is not node
    )


def as_function(node: Comprehension, name: str) -> list[Any]:
    """The last statement is the function."""
    rebound = rebound_in(node)
    node, is_list = copy.deepcopy(node), isinstance(node, ast.ListComp)
    (step,) = trees.statements("_lf_list.append(_)" if is_list else "yield", node)
    if is_list:
        step.value.args = [node.elt]
    else:
        step.value.value = node.elt
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            step = ast.copy_location(ast.If(test, [step], []), node)
        (loop,) = trees.statements(f"for _ in {ITEMS}: pass", node)
        loop.target, loop.body = clause.target, [step]
        if clause is not node.generators[0]:
            loop.iter = clause.iter
        step = loop

    lines = [f"if False: {' = '.join(rebound)} = None"] if rebound else []
    lines += [f"def {name}({ITEMS}):"]
    lines += [f"    nonlocal {', '.join(rebound)}"] if rebound else []
    lines += ["    _lf_list = []", "    pass", "    return _lf_list"] if is_list else ["    pass"]
    statements = trees.statements("\n".join(lines), node)
    statements[-1].body[-2 if is_list else -1] = step
    return statements
