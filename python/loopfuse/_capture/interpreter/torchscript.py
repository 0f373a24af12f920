"""Cells under torch.jit.script. Their graph shows whether they are pure; then they just run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import library
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import plain
from loopfuse._errors import Refusal

_IMPURE = {
    "prim::SetAttr", "prim::PythonOp", "prim::Print", "prim::CallMethod", "prim::fork",
    "prim::tolist", "prim::requires_grad", "prim::grad", "aten::warn", "aten::save",
    "aten::backward", "aten::grad", "aten::manual_seed", "aten::stride", "aten::is_contiguous",
}  # fmt: skip


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _edits_argument(node: Any) -> bool:
    """Whether the node changes a list or dict that the graph did not make."""
    is_edit = node.kind() in (
        "aten::append",
        "aten::_set_item",
        "aten::pop",
        "aten::extend",
        "aten::insert",
    )
    return is_edit and next(node.inputs()).node().kind() not in (
        "prim::ListConstruct",
        "prim::DictConstruct",
    )


def in_order(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    others = schema.arguments[len(args) :]
    is_missing = any(p.name not in kwargs and not p.has_default_value() for p in others)
    if is_missing or not kwargs.keys() <= {p.name for p in others}:
        raise TypeError("the arguments do not fit the scripted function")
    return [*args, *(kwargs.get(p.name, p.default_value) for p in others)]


def call(
    interpreter: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    world, recorder = interpreter.world, interpreter.recorder
    world.pin(function)
    if isinstance(function, torch.ScriptMethod):
        raise Refusal(
            "a scripted module is fused only through its `forward`",
            "call the module itself, or set PYTORCH_JIT=0",
        )
    graph = function.inlined_graph
    holders = (
        {next(graph.inputs()).unique(): function} if isinstance(function, torch.nn.Module) else {}
    )
    for node in _nodes(graph):
        if node.kind() in _IMPURE or _edits_argument(node):
            raise Refusal(
                f"a scripted function uses {node.kind()}, which may have side effects",
                "remove `torch.jit.script` from it, or set PYTORCH_JIT=0",
            )
        if (
            node.kind() == "prim::GetAttr"
            and (holder := holders.get(node.input().unique())) is not None
        ):
            # The script reads its attributes itself; this guards them, and names its tensors.
            value = holders[node.output().unique()] = world.read(holder, node.s("name"))
            if isinstance(value, Tensor):
                recorder.alias(world.outside[id(value)].real, value)
            elif not isinstance(value, torch.nn.Module):
                plain(interpreter, value)
    values, keywords = library.exposed(interpreter, (args, kwargs))
    if isinstance(function, torch.nn.Module):
        schema, values = function._c._get_method("forward").schema, (function._c, *values)  # type: ignore
    else:
        schema = function.schema
    # A copy, since one that has run before would now run kernels of the optimiser's own, which
    # detach their operands.
    fresh = torch._C._create_function_from_graph("fresh", graph)
    with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowAutograd():
        return fresh(*in_order(schema, values, keywords))
