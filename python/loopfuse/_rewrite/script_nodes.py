"""The Python expression for one node of a TorchScript graph."""

from collections.abc import Callable
from typing import Any

import torch

from loopfuse._rewrite.unreachable import holds_tensors

# For numbers, truth values, lists and tuples.
_PLAIN = {
    "aten::add": "{0} + {1}",
    "aten::sub": "{0} - {1}",
    "aten::mul": "{0} * {1}",
    "aten::neg": "-{0}",
    "aten::floordiv": "{0} // {1}",
    "aten::remainder": "{0} % {1}",
    "aten::eq": "{0} == {1}",
    "aten::ne": "{0} != {1}",
    "aten::lt": "{0} < {1}",
    "aten::le": "{0} <= {1}",
    "aten::gt": "{0} > {1}",
    "aten::ge": "{0} >= {1}",
    "aten::__not__": "not {0}",
    "aten::__and__": "{0} & {1}",
    "aten::__or__": "{0} | {1}",
    "aten::__range_length": "len(range({0}, {1}, {2}))",
    "aten::__derive_index": "{1} + {0} * {2}",
    "aten::__contains__": "{1} in {0}",
}
# For tensors too.
_ANY = {
    "aten::__is__": "{0} is {1}",
    "aten::__isnot__": "{0} is not {1}",
    "aten::__getitem__": "{0}[{1}]",
    "aten::len": "len({0})",
    "aten::dim": "{0}.dim()",
    "aten::Bool": "bool({0})",
    "aten::Int": "int({0})",
    "aten::Float": "float({0})",
    "aten::format": "{0}.format({rest})",
    "prim::device": "{0}.device",
    "prim::TupleIndex": "{0}[{1}]",
    "prim::unchecked_cast": "{0}",
    "prim::ListConstruct": "[{all}]",
    "prim::TupleConstruct": "({all})",
}
# Those that PyTorch can run without TorchScript's interpreter.
_OPERATORS_IN_PRIM = {"prim::min", "prim::max", "prim::abs", "prim::is_cuda"}
_NEED_INTERPRETER = {"aten::warn", "aten::grad", "aten::backward", "aten::wait", "aten::str"}
# TorchScript's integers wrap around, and Python's do not.
_LARGEST_FACTOR = 2**31
# In a graph, a dtype is its number.
_SCRATCH: Any = torch._C.Graph()
_NUMBER_OF_DTYPE = {
    dtype: _SCRATCH.insertConstant(dtype).toIValue()
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPE_OF_NUMBER = {None: None} | {number: dtype for dtype, number in _NUMBER_OF_DTYPE.items()}


class Untranslatable(Exception):
    """The graph has something that Python would not do in the same way."""


def _has_tensors(value: Any) -> bool:
    return holds_tensors(value.type())


def is_subscript(node: Any) -> bool:
    is_view = node.kind() in ("aten::select", "aten::slice")
    is_of_tensor = is_view and node.inputsAt(0).type().kind() == "TensorType"
    return is_of_tensor and type(node.inputsAt(1).toIValue()) is int


def takes_everything(node: Any) -> bool:
    """Whether it is a `:` that only leads to the next part of the same subscript."""
    if node.kind() != "aten::slice" or not is_subscript(node):
        return False
    _, _, start, end, step = node.inputs()
    is_whole = start.type().kind() == end.type().kind() == "NoneType" and step.toIValue() == 1
    return is_whole and all(is_subscript(use.user) for use in node.output().uses())


def _subscript(node: Any, operands: list[str]) -> str:
    """`select` or `slice`, as the user wrote it, since that may move with the step."""
    dim = node.inputsAt(1).toIValue()
    has_unit_step = node.kind() == "aten::slice" and node.inputsAt(4).toIValue() == 1
    part = ":".join(operands[2:4] if has_unit_step else operands[2:])
    parts = [":"] * dim + [part] if dim >= 0 else ["...", part] + [":"] * (-dim - 1)
    return f"{operands[0]}[{', '.join(parts)}]"


def _is_default(parameter: Any, value: Any) -> bool:
    is_constant = value.node().kind() == "prim::Constant" and not _has_tensors(value)
    if not is_constant or not parameter.has_default_value():
        return False
    given, default = value.toIValue(), parameter.default_value
    return type(given) is type(default) and given == default


def _operator_call(node: Any, operands: list[str], constant: Callable[[Any], str]) -> str:
    kind = node.kind()
    is_known = kind.startswith("aten::") or kind in _OPERATORS_IN_PRIM
    if not is_known or kind in _NEED_INTERPRETER or node.schema() == "(no schema)":
        raise Untranslatable(kind)
    schema = torch._C.parse_schema(node.schema())
    # A list would be copied on its way to the operator, and the edit be lost.
    edited = [p for p in schema.arguments if p.alias_info is not None and p.alias_info.is_write]
    if len(schema.arguments) != len(operands) or any(p.type.kind() != "TensorType" for p in edited):
        raise Untranslatable(kind)
    library, _, name = kind.partition("::")
    packet = getattr(getattr(torch.ops, library), name)
    # A number that changes with the step becomes a tensor, for which there is another overload.
    takes_number = any("number" in p.type.annotation_str for p in schema.arguments[1:2])
    function = packet if takes_number else getattr(packet, schema.overload_name or "default")
    given = list(zip(schema.arguments, node.inputs(), operands, strict=True))
    while given and _is_default(*given[-1][:2]):
        given.pop()
    arguments = [f"{p.name}={operand}" if p.kwarg_only else operand for p, _, operand in given]
    return f"{constant(function)}({', '.join(arguments)})"


def expression_of(node: Any, operands: list[str], constant: Callable[[Any], str]) -> str:
    """`operands` are the expressions of its inputs. `constant` gives that of any object."""
    kind, inputs = node.kind(), list(node.inputs())
    is_on_tensor = bool(inputs) and inputs[0].type().kind() == "TensorType"
    is_plain = not any(map(_has_tensors, inputs))
    factors = [value.toIValue() for value in inputs if kind == "aten::mul" and is_plain]
    if any(type(factor) is int and abs(factor) > _LARGEST_FACTOR for factor in factors):
        raise Untranslatable("a product that may overflow")
    if form := _ANY.get(kind) or (is_plain and _PLAIN.get(kind)):
        items = [f"{operand}, " for operand in operands]
        return form.format(*operands, all="".join(items), rest="".join(items[1:]))
    if kind == "aten::size" and is_on_tensor:
        whole = len(operands) == 1
        return f"list({operands[0]}.shape)" if whole else f"{operands[0]}.size({operands[1]})"
    if is_subscript(node):
        return _subscript(node, operands)
    if kind == "prim::dtype":
        return f"{constant(_NUMBER_OF_DTYPE)}[{operands[0]}.dtype]"
    if kind == "aten::tensor" and inputs[0].type().kind() != "ListType":
        number, dtype, device, requires_grad = operands
        options = f"dtype={constant(_DTYPE_OF_NUMBER)}[{dtype}], device={device}"
        return f"torch.tensor({number}, {options}, requires_grad={requires_grad})"
    if kind == "aten::_set_item" and inputs[0].type().kind() == "ListType":
        return "{}.__setitem__({}, {})".format(*operands)
    call = _operator_call(node, operands, constant)
    if kind == "aten::div" and is_plain:  # by zero, TorchScript does not raise
        return f"{operands[0]} / {operands[1]} if {operands[1]} else {call}"
    return call
