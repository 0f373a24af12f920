"""Loops in code that cannot be rewritten. They are found by reading it, and then reported."""

import ast
import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch._library import custom_ops

from loopfuse._errors import Line, Place, Refusal
from loopfuse._source import names
from loopfuse._source.definitions import definition_of
from loopfuse._source.origins import is_library_code

NO_SOURCE = Refusal(
    "its source text is missing, or has changed since it was imported",
    "define it in a file or a notebook cell, or write the loop with loopfuse.scan",
)
EDITS_VARIABLES = Refusal(
    "its function calls `exec`, or has a variable that starts with `_lf_`",
    "move the loop into a function of its own",
    only_warns=True,
)
IN_CUSTOM_FUNCTION = Refusal(
    "it is inside the forward of a custom autograd.Function",
    "call the loop as a plain function, which loopfuse differentiates",
    only_warns=True,
)
IN_OPERATOR = Refusal(
    "it is inside an operator that is registered with torch.library",
    "call the operator's Python function directly",
    only_warns=True,
)
IN_TORCHSCRIPT = Refusal(
    "it is inside TorchScript",
    "remove `torch.jit.script` from the code that holds the loop, or set PYTORCH_JIT=0",
    only_warns=True,
)


def has_for(code: CodeType) -> bool:
    return any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))


def has_loop(code: CodeType) -> bool:
    jumps = (i for i in dis.get_instructions(code) if i.opcode in dis.hasjrel + dis.hasjabs)
    return any(jump.argval <= jump.offset for jump in jumps)


def recurrence_in(function: Any) -> Place | None:
    """The function's first loop in which a step reads what the one before it left."""
    if not isinstance(function, FunctionType) or is_library_code(function):
        return None
    for node in ast.walk(definition_of(function) or ast.Pass()):
        if isinstance(node, ast.For | ast.While):
            collectors = [part for parts in names.collected_in(node) for part in parts]
            if names.carried_by(node) - names.names_in(collectors):
                return Place(Line(function.__code__.co_filename, node.lineno), function.__name__)
    return None


def recurrence_in_operator(name: str) -> Place | None:
    definition = custom_ops.OPDEFS.get(name)
    return None if definition is None else recurrence_in(definition._init_fn)


def _scripted_loops(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        if node.kind() == "prim::Loop":
            yield node
        for inner in node.blocks():
            yield from _scripted_loops(inner)


def has_scripted_recurrence(scripted: Any) -> bool:
    """Whether one of its loops carries a tensor, or sets an attribute to one."""
    for loop in _scripted_loops(scripted.inlined_graph):
        stored = [node.inputsAt(1) for node in next(loop.blocks()).findAllNodes("prim::SetAttr")]
        if any("Tensor" in value.type().annotation_str for value in (*loop.outputs(), *stored)):
            return True
    return False
