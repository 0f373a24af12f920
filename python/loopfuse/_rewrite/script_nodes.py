"""The Python expression for one node of a TorchScript graph."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from loopfuse._rewrite.unreachable import holds_tensors

# In the forms below, `{0}` is the first operand, `{all}` lists all, and `{rest}` all but the first.
_ANY = {
    "aten::__is__": "{0} is {1}",
    "aten::__isnot__": "{0} is not {1}",
    "aten::__getitem__": "{0}[{1}]",
    "aten::_set_item": "{0}[{1}] = {2}",
    "aten::len": "len({0})",
    "aten::dim": "{0}.dim()",
    "aten::Bool": "bool({0})",
    "aten::Int": "int({0})",
    "aten::Float": "float({0})",
    "aten::warn": "warnings.warn({0})",
    "prim::data": "{0}.data",
    "prim::device": "{0}.device",
    "prim::dtype": "NUMBER_OF_DTYPE[{0}.dtype]",
    "prim::requires_grad": "{0}.requires_grad",
    "prim::TupleIndex": "{0}[{1}]",
    "prim::unchecked_cast": "{0}",
    "prim::ListConstruct": "[{all}]",
    "prim::TupleConstruct": "({all})",
}
_ON_LISTS = {
    "aten::add": "{0} + {1}",
    "aten::mul": "{0} * {1}",
    "aten::slice": "{0}[{1}:{2}:{3}]",
    "aten::list": "list({0})",
    "aten::copy": "list({0})",
    **{
        f"aten::{method}": f"{{0}}.{method}({{rest}})"
        for method in ("clear", "extend", "insert", "pop", "reverse")
    },
}
_WITHOUT_TENSORS = {
    "aten::add": "{0} + {1}",
    "aten::sub": "{0} - {1}",
    "aten::mul": "{0} * {1}",
    "aten::neg": "-{0}",
    "aten::eq": "{0} == {1}",
    "aten::ne": "{0} != {1}",
    "aten::lt": "{0} < {1}",
    "aten::le": "{0} <= {1}",
    "aten::gt": "{0} > {1}",
    "aten::ge": "{0} >= {1}",
    "aten::__not__": "not {0}",
    "aten::__and__": "{0} & {1}",
    "aten::__or__": "{0} | {1}",
    "aten::__contains__": "{1} in {0}",
    "prim::abs": "abs({0})",
}
_ON_INTEGERS = {  # for floats, TorchScript has rules of its own
    "aten::floordiv": "{0} // {1}",
    "aten::remainder": "{0} % {1}",
    "aten::__range_length": "len(range({all}))",
    "aten::__derive_index": "{1} + {0} * {2}",
    "prim::min": "min({all})",
    "prim::max": "max({all})",
}
# Outside these domains Python raises, so TorchScript's operator takes over.
_WITHIN_DOMAIN = {
    "aten::div": "{0} / {1} if {1} != 0",
    "aten::pow": "math.pow({0}, {1}) if 0 < {0} <= 1 and {1} >= 0",
    "aten::sqrt": "math.sqrt({0}) if {0} >= 0",
    "aten::log": "math.log({0}) if {0} > 0",
    "aten::exp": "math.exp({0}) if {0} < 700",
    "aten::sin": "math.sin({0}) if abs({0}) < math.inf",
    "aten::cos": "math.cos({0}) if abs({0}) < math.inf",
}
_OPERATORS_IN_PRIM = {"prim::min", "prim::max", "prim::abs", "prim::is_cuda"}
_NEED_INTERPRETER = {"aten::grad", "aten::backward", "aten::wait", "aten::str"}
_GENERIC_TYPES = {"VarType", "AnyType", "DictType", "ClassType"}  # which `torch.ops` cannot take

# In a graph, a dtype is its number.
_SCRATCH: Any = torch._C.Graph()
_NUMBER_OF_DTYPE = {
    dtype: _SCRATCH.insertConstant(dtype).toIValue()
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
NAMESPACE = {  # of the expressions
    "math": math,
    "torch": torch,
    "warnings": warnings,
    "NUMBER_OF_DTYPE": _NUMBER_OF_DTYPE,
    "DTYPE_OF_NUMBER": {None: None} | {number: dtype for dtype, number in _NUMBER_OF_DTYPE.items()},
}


class Untranslatable(Exception):
    """The graph has something that Python would not do in the same way. The text names it."""


def _kind_of(value: Any) -> str:
    return str(value.type().kind())


def _is_generic(kind: Any) -> bool:
    return kind.kind() in _GENERIC_TYPES or any(map(_is_generic, kind.containedTypes()))


def is_subscript(node: Any) -> bool:
    is_view = node.kind() in ("aten::select", "aten::slice")
    is_of_tensor = is_view and _kind_of(node.inputsAt(0)) == "TensorType"
    return is_of_tensor and type(node.inputsAt(1).toIValue()) is int


def takes_everything(node: Any) -> bool:
    """Whether it is a `:` that only leads to the next part of the same subscript."""
    if node.kind() != "aten::slice" or not is_subscript(node):
        return False
    _, _, start, end, step = node.inputs()
    is_whole = _kind_of(start) == _kind_of(end) == "NoneType" and step.toIValue() == 1
    return is_whole and all(is_subscript(use.user) for use in node.output().uses())


def _subscript(node: Any, operands: list[str]) -> str:
    """`select` or `slice`, as the user wrote it, since that may move with the step."""
    dim = node.inputsAt(1).toIValue()
    has_unit_step = node.kind() == "aten::slice" and node.inputsAt(4).toIValue() == 1
    part = ":".join(operands[2:4] if has_unit_step else operands[2:])
    parts = [":"] * dim + [part] if dim >= 0 else ["...", part] + [":"] * (-dim - 1)
    return f"{operands[0]}[{', '.join(parts)}]"


def _is_constant(value: Any) -> bool:
    return value.node().kind() == "prim::Constant" and not holds_tensors(value.type())


def _is_default(parameter: Any, value: Any) -> bool:
    if not _is_constant(value) or not parameter.has_default_value():
        return False
    given, default = value.toIValue(), parameter.default_value
    return type(given) is type(default) and given == default


def _operator_call(node: Any, operands: list[str], constant: Callable[[Any], str]) -> str:
    kind = node.kind()
    is_known = kind.startswith("aten::") or kind in _OPERATORS_IN_PRIM
    if not is_known or kind in _NEED_INTERPRETER or node.schema() == "(no schema)":
        raise Untranslatable(kind)
    schema = torch._C.parse_schema(node.schema())
    for parameter in schema.arguments:
        # A list would be copied on its way to the operator, and an edit be lost.
        is_edited = parameter.alias_info is not None and parameter.alias_info.is_write
        if _is_generic(parameter.type) or (is_edited and parameter.type.kind() != "TensorType"):
            raise Untranslatable(kind)
    if len(schema.arguments) != len(operands):
        raise Untranslatable(kind)
    given = list(zip(schema.arguments, node.inputs(), operands, strict=True))
    while given and _is_default(*given[-1][:2]):
        given.pop()
    # A number that changes with the step becomes a tensor, for which there is another overload.
    may_change = any("number" in p.type.annotation_str and not _is_constant(v) for p, v, _ in given)
    library, _, name = kind.partition("::")
    function = getattr(getattr(torch.ops, library), name)
    if not (may_change and any(holds_tensors(value.type()) for value in node.inputs())):
        function = getattr(function, schema.overload_name or "default")
    arguments = [f"{p.name}={operand}" if p.kwarg_only else operand for p, _, operand in given]
    return f"{constant(function)}({', '.join(arguments)})"


def _is_number_or_numbers(value: Any) -> bool:
    """Not an empty list, whose dtype only TorchScript knows."""
    is_made_here = value.node().kind() == "prim::ListConstruct" and value.node().inputsSize() > 0
    is_flat = value.type().annotation_str in ("List[int]", "List[float]", "List[bool]")
    return _kind_of(value) != "ListType" or (is_flat and (is_made_here or bool(value.toIValue())))


def _form_of(node: Any) -> str | None:
    kind, inputs = node.kind(), list(node.inputs())
    kinds = [_kind_of(value) for value in inputs]
    if kind == "aten::size":
        return "list({0}.shape)" if len(inputs) == 1 else "{0}.size({1})"
    if kind == "prim::DictConstruct":
        return "{{" + "".join(f"{{{i}}}: {{{i + 1}}}, " for i in range(0, len(inputs), 2)) + "}}"
    if kind == "aten::tensor" and _is_number_or_numbers(inputs[0]):
        return "torch.tensor({0}, dtype=DTYPE_OF_NUMBER[{1}], device={2}, requires_grad={3})"
    if kind == "aten::format":  # floats are spelt differently, which a message can bear
        is_message = all(use.user.kind() == "prim::RaiseException" for use in node.output().uses())
        is_alike = set(kinds) <= {"StringType", "IntType"}
        return "{0}.format({rest})" if is_message or is_alike else None
    forms = dict(_ANY)
    if not any(holds_tensors(value.type()) for value in inputs):
        forms |= _WITHOUT_TENSORS
    if kinds[:1] == ["ListType"]:
        forms |= _ON_LISTS
    if set(kinds) == {"IntType"}:
        forms |= _ON_INTEGERS
    return forms.get(kind)


def expression_of(node: Any, operands: list[str], constant: Callable[[Any], str]) -> str:
    """`operands` are the expressions of its inputs. `constant` gives that of any object.

    For the assignment of an item, it is a statement.
    """
    if is_subscript(node):
        return _subscript(node, operands)
    if (form := _form_of(node)) is not None:
        items = [f"{operand}, " for operand in operands]
        return form.format(*operands, all="".join(items), rest="".join(items[1:]))
    call = _operator_call(node, operands, constant)
    is_on_numbers = all(_kind_of(value) in ("IntType", "FloatType") for value in node.inputs())
    form = _WITHIN_DOMAIN.get(node.kind())
    if form is not None and is_on_numbers and f"{{{len(operands) - 1}}}" in form:
        gives_float = _kind_of(node.output()) == "FloatType"
        return f"{form.format(*operands)} else {call}" if gives_float else call
    return call
