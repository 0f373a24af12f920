"""`v[fired] += x[fired]`: computed for every element, so that no shape depends on the mask."""

import ast
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._capture import operators
from loopfuse._capture.scope import Scope

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter


class _DoesNotFit(Exception):
    """The statement is more than arithmetic on selections by one mask."""


def _assignment(statement: ast.stmt) -> tuple[ast.Subscript, ast.expr]:
    if any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement)):
        raise _DoesNotFit  # the mask could differ between its uses
    match statement:
        case ast.Assign(targets=[ast.Subscript() as target]):
            return target, statement.value
        case ast.AugAssign(target=ast.Subscript() as target):
            return target, ast.BinOp(target, statement.op, statement.value)
    raise _DoesNotFit


def _assign(run: "Interpreter", statement: ast.stmt, scope: Scope) -> None:
    place, expression = _assignment(statement)
    before = run.effects()
    target, mask = run.evaluate(place.value, scope), run.evaluate(place.slice, scope)
    is_mask = isinstance(mask, Tensor) and mask.dtype is torch.bool
    if not is_mask or not isinstance(target, Tensor) or target.shape[: mask.dim()] != mask.shape:
        raise _DoesNotFit
    run.world.measured.update((id(target), id(mask)))
    mask = mask[(..., *[None] * (target.dim() - mask.dim()))]

    def everywhere(node: ast.expr) -> Any:
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            left, right = everywhere(node.left), everywhere(node.right)
            return operators.binary(run, operators.BINARY[type(node.op)], left, right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return operators.binary(run, "mul", everywhere(node.operand), -1)
        if isinstance(node, ast.Subscript) and ast.dump(node.slice) == ast.dump(place.slice):
            value, shape = run.evaluate(node.value, scope), target.shape
        elif operators.is_number(value := run.evaluate(node, scope)):
            return value
        else:
            shape = torch.Size()
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, target.dtype):
            raise _DoesNotFit
        # What is not selected must not send an infinite derivative back.
        return torch.where(mask, value, value.new_ones(()))

    result = everywhere(expression)
    # Part of the statement has already run once, which a property with effects would show.
    if result.dtype != target.dtype or run.effects() != before:
        raise _DoesNotFit
    target.copy_(torch.where(mask, result, target))


def assigns(run: "Interpreter", statement: ast.stmt, scope: Scope) -> bool:
    """Run the statement if it has this form, and say whether it had."""
    try:
        _assign(run, statement, scope)
    except _DoesNotFit:
        return False
    return True
