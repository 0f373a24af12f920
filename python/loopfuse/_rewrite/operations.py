"""The syntax that may call a method of the user's: `a.name`, `a[key]`, `a @ b` and the like."""

import ast
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
}


class Operation(NamedTuple):
    function: Callable[..., Any]  # does what the syntax does, and has no Python frame
    line: int
    name: str  # of the first operand's attribute, or of its special method
    reflected: str = ""  # the second operand's special method
    is_attribute: bool = False


def operation_in(node: ast.expr) -> tuple[Operation, list[ast.expr]] | None:
    """With its operands."""
    match node:
        case ast.Attribute(owner, name, ast.Load()):
            getter = operator.attrgetter(name)
            return Operation(getter, node.lineno, name, is_attribute=True), [owner]
        case ast.Subscript(holder, key, ast.Load()):
            return Operation(operator.getitem, node.lineno, "__getitem__"), [holder, key]
        case ast.BinOp(left, kind, right):
            name, reflected = f"__{_BINARY[type(kind)]}__", f"__r{_BINARY[type(kind)]}__"
            return Operation(getattr(operator, name), node.lineno, name, reflected), [left, right]
    return None
