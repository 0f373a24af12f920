"""Python's operators, on tensors, symbolic numbers, containers and objects."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from loopfuse._capture.interpreter import containers, numpy_calls, sets, tensors, text
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate
from loopfuse._capture.interpreter.members import own_method, special_method
from loopfuse._capture.interpreter.scalar_tensors import number_in
from loopfuse._capture.interpreter.values import DictView, is_number
from loopfuse._errors import Refusal
from loopfuse._plan.places import CONTAINERS, MISSING, is_constant
from loopfuse._plan.scalars import Scalar, gathered, is_array, value_of, varies

BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def both(a: Any, b: Any) -> Any:
    return a and b


def either(a: Any, b: Any) -> Any:
    return a or b


def is_index_arithmetic(node: ast.expr) -> bool:
    """Whether evaluating a comparison needlessly is harmless, so `and` need not stop early."""
    simple = (ast.Compare, ast.BinOp, ast.Name, ast.Attribute, ast.Constant)
    parts = [part for part in ast.walk(node) if isinstance(part, ast.expr)]
    return isinstance(node, ast.Compare) and all(isinstance(part, simple) for part in parts)


def condition(interpreter: Interpreter, value: Any) -> Any:
    """`bool(value)`, as a Scalar if it depends on one."""
    if isinstance(value, Scalar):
        return value if type(value.value) is bool else interpreter.world.compute(bool, value)
    if isinstance(value, Tensor) and (element := interpreter.mirrors.of(value)) is not None:
        return condition(interpreter, element)
    if isinstance(value, Tensor) and value.numel() == 1 and not interpreter.recorder.checking:
        return condition(interpreter, number_in(interpreter, value))
    if isinstance(value, Tensor) or is_constant(value):
        return bool(value)
    if isinstance(value, DictView):
        return bool(containers.length(interpreter, value))
    for name in ("__bool__", "__len__"):
        if (method := special_method(interpreter, value, name)) is not MISSING:
            return condition(interpreter, interpreter.call(method))
    return True


def identical(interpreter: Interpreter, left: Any, right: Any) -> bool:
    if left is right or left is None or right is None:
        return left is right
    if any(type(value_of(side)) is bool for side in (left, right)):
        return interpreter.world.assume(left) is interpreter.world.assume(right)
    if (is_constant(left) or is_constant(right)) and not (is_number(left) and is_number(right)):
        return False
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return interpreter.world.is_same(left, right)
    merged = [id(merge.objects[0]) for merge in interpreter.world.merges]
    if not any(
        interpreter.world.is_outside(side) or isinstance(side, Scalar) or id(side) in merged
        for side in (left, right)
    ):
        return False
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return False
    # A step may put one tuple into two places, which the guard of the first step cannot see.
    if not any(isinstance(side, Scalar | tuple) or id(side) in merged for side in (left, right)):
        return interpreter.world.is_same(left, right)
    raise Refusal(
        "the step asks whether two objects are the same one", "make that test before the loop"
    )


def _is_shape(interpreter: Interpreter, value: Any) -> bool:
    return isinstance(value, tuple) and all(map(is_number, iterate(interpreter, value)))


def _equals_only_itself(value: Any) -> bool:
    kind: Any = type(value)
    is_ours = str(kind.__module__).startswith("loopfuse")
    return kind.__eq__ is object.__eq__ and kind.__ne__ is object.__ne__ and not is_ours


def compare(
    interpreter: Interpreter, function: Callable[[Any, Any], Any], left: Any, right: Any
) -> Any:
    if is_number(left) and is_number(right):
        return interpreter.world.compute(function, left, right)
    name = function.__name__
    attempts = [(left, f"__{name}__", right), (right, f"__{_MIRRORED.get(name, name)}__", left)]
    if type(left) is not type(right) and isinstance(right, type(left)):
        attempts.reverse()
    if (result := _ask(interpreter, attempts)) is not NotImplemented:
        return result
    if _is_shape(interpreter, left) and _is_shape(interpreter, right):
        shapes = [gathered(tuple, list(iterate(interpreter, side))) for side in (left, right)]
        if any(shape.varies for shape in shapes):
            return interpreter.world.compute(function, *shapes)
    if (left is None or right is None) and function in (operator.eq, operator.ne):
        kind: Any = type(right if left is None else left)
        if issubclass(kind, (Tensor, Scalar, *CONTAINERS)) or kind.__eq__ is object.__eq__:
            return function(left is None, right is None)
    if function in (operator.eq, operator.ne) and all(map(_equals_only_itself, (left, right))):
        return function(identical(interpreter, left, right), True)
    return tensors.call_native(interpreter, function, (left, right), {}, takes_numbers=True)


def _ask(interpreter: Interpreter, attempts: list[tuple[Any, str, Any]]) -> Any:
    """The first answer of an operand's method that is written in Python, or NotImplemented."""
    for owner, name, other in attempts:
        method = own_method(interpreter, owner, name)
        result = NotImplemented if method is MISSING else interpreter.call(method, other)
        if result is not NotImplemented:
            return result
    return NotImplemented


def _by_own_methods(
    interpreter: Interpreter, name: str, left: Any, right: Any, in_place: bool
) -> Any:
    own, reflected = (left, f"__{name}__", right), (right, f"__r{name}__", left)
    attempts = [own] if type(left) is type(right) else [own, reflected]
    overrides = getattr(type(right), reflected[1], None) is not getattr(
        type(left), reflected[1], None
    )
    if isinstance(right, type(left)) and overrides:
        attempts.reverse()
    if in_place and isinstance(left, list | dict):  # whose own operator would come next
        attempts = []
    return _ask(interpreter, [(left, f"__i{name}__", right)] * in_place + attempts)


def binary(
    interpreter: Interpreter, name: str, left: Any, right: Any, in_place: bool = False
) -> Any:
    function = getattr(operator, f"__{name}__")
    if in_place and is_array(value_of(left)):
        raise Refusal("the step edits a NumPy array in place", "write `a = a + b` for `a += b`")
    if any(is_array(value_of(side)) for side in (left, right)):
        if not any(isinstance(side, Tensor) for side in (left, right)):
            return numpy_calls.compute(interpreter, function, (left, right))
    elif is_number(left) and is_number(right):
        return interpreter.world.compute(function, left, right)
    if isinstance(left, str):
        return text.compute(interpreter, function, (left, right))
    if (result := _by_own_methods(interpreter, name, left, right, in_place)) is not NotImplemented:
        return result
    if type(left) is set and in_place:
        return sets.call_method(interpreter, left, f"__i{name}__", (right,))
    if isinstance(left, dict) and name == "or":
        if not in_place and (type(left), type(right)) != (dict, dict):
            raise Refusal("`|` joins a subclass of dict", "write `{**a, **b}`")
        joined = left if in_place else containers.call_method(interpreter, left, "copy", (), {})
        containers.call_method(interpreter, joined, "update", (right,), {})
        return joined
    if isinstance(left, list) and in_place:
        if name != "add":
            raise Refusal("the step repeats a list in place", "write `items = items * n`")
        containers.call_method(interpreter, left, "extend", (right,), {})
        return left
    if isinstance(left, Size) and type(right) is tuple and any(map(varies, right)):
        left = tuple(left)
    if isinstance(right, Size) and type(left) is tuple and any(map(varies, left)):
        right = tuple(right)
    if type(left) in (list, tuple) and type(right) in (list, tuple) and name == "add":
        return type(left)(iterate(interpreter, left)) + type(right)(iterate(interpreter, right))
    if type(left) in (list, tuple) and name == "mul":
        return type(left)(iterate(interpreter, left)) * interpreter.world.fix(right)
    if in_place:
        function = getattr(operator, f"__i{name}__")
    return tensors.call_native(
        interpreter, function, (left, right), {}, takes_numbers=name != "pow"
    )
