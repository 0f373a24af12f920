"""`v[fired] += x[fired]`: computed for every element, so that no shape depends on the mask."""

import ast
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import operators
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.values import is_number
from loopfuse._capture.tracing.scope import Scope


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


def _assign(interpreter: Interpreter, statement: ast.stmt, scope: Scope) -> None:
    place, expression = _assignment(statement)
    before = interpreter.effects()
    target, mask = (
        interpreter.evaluate(place.value, scope),
        interpreter.evaluate(place.slice, scope),
    )
    is_mask = isinstance(mask, Tensor) and mask.dtype is torch.bool
    if not is_mask or not isinstance(target, Tensor) or target.shape[: mask.dim()] != mask.shape:
        raise _DoesNotFit
    interpreter.world.measured.update((id(target), id(mask)))
    mask = mask[(..., *[None] * (target.dim() - mask.dim()))]

    def everywhere(node: ast.expr) -> Any:
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            left, right = everywhere(node.left), everywhere(node.right)
            return operators.binary(interpreter, operators.BINARY[type(node.op)], left, right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return operators.binary(interpreter, "mul", everywhere(node.operand), -1)
        if isinstance(node, ast.Subscript) and ast.dump(node.slice) == ast.dump(place.slice):
            value, shape = interpreter.evaluate(node.value, scope), target.shape
        elif is_number(value := interpreter.evaluate(node, scope)):
            return value
        else:
            shape = torch.Size()
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, target.dtype):
            raise _DoesNotFit
        # What is not selected must not send an infinite derivative back.
        return torch.where(mask, value, value.new_ones(()))

    result = everywhere(expression)
    # Part of the statement has already run once, which a property with effects would show.
    if result.dtype != target.dtype or interpreter.effects() != before:
        raise _DoesNotFit
    target.copy_(torch.where(mask, result, target))


def assigns(interpreter: Interpreter, statement: ast.stmt, scope: Scope) -> bool:
    """Run the statement if it has this form, and say whether it had."""
    try:
        _assign(interpreter, statement, scope)
    except _DoesNotFit:
        return False
    return True
