"""Finds integers in a TorchScript graph that may wrap around, which Python's would not."""

from typing import Any

_MULTIPLYING = ("aten::mul", "aten::pow", "aten::__lshift__")
_ADDING = ("aten::add", "aten::sub")
_LARGEST_FACTOR = 2**31


def has_large_factor(node: Any) -> bool:
    is_product = node.kind() == "aten::mul" and node.output().type().kind() == "IntType"
    factors = [value.toIValue() or 0 for value in node.inputs()] if is_product else []
    return any(abs(factor) > _LARGEST_FACTOR for factor in factors)


def _is_inside(value: Any, loop: Any) -> bool:
    owner = value.node().owningBlock().owningNode()
    while owner is not None and owner != loop:
        owner = owner.owningBlock().owningNode()
    return owner is not None and value.node().kind() != "prim::Constant"


def _is_size_by_step(value: Any, loop: Any) -> bool:
    """`x.shape[i]`. The product of those fits, and `batch_norm` has a loop that computes it."""
    node = value.node()
    is_size = node.kind() == "aten::__getitem__" and node.inputsAt(0).node().kind() == "aten::size"
    return is_size and _is_inside(node.inputsAt(1), loop)


def has_growing_integer(loop: Any) -> bool:
    """Whether a step leaves an integer that may grow by a factor, as a congruential generator's."""
    (body,) = loop.blocks()
    stored = [node.inputsAt(2) for node in body.findAllNodes("aten::_set_item")]
    waiting, seen = [*body.outputs(), *stored], set()
    while waiting:
        value = waiting.pop()
        if value.type().kind() != "IntType" or value.unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        changing = [operand for operand in node.inputs() if _is_inside(operand, loop)]
        is_doubling = node.kind() in _ADDING and len(changing) == 2
        is_numel = any(_is_size_by_step(operand, loop) for operand in changing)
        if is_doubling or (node.kind() in _MULTIPLYING and changing and not is_numel):
            return True
        waiting += [*changing, *(result for inner in node.blocks() for result in inner.outputs())]
    return False
