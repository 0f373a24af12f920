"""Loops in code that cannot be rewritten. They are found by reading it, and then reported."""

import ast
import dis
import inspect
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._library import custom_ops

from loopfuse._errors import Line, Place, Refusal
from loopfuse._plan.places import get_place
from loopfuse._source import names
from loopfuse._source.definitions import definition_of
from loopfuse._source.origins import SUSPENDS, is_library_code, is_users_module, user_place

DEEPEST_HELPER = 2  # calls; further down, a loop is as likely to be one that never runs

NO_SOURCE = Refusal(
    "its source text is missing, or has changed since it was imported",
    "define it in a file or a notebook cell, or write the loop with loopfuse.scan",
)
EDITS_VARIABLES = Refusal(
    "its function calls `exec`, writes to `locals()`, or has a variable that starts with `_lf_`",
    "move the loop into a function of its own",
    only_warns=True,
)
IN_OPERATOR = Refusal(
    "it is inside an operator that is registered with torch.library",
    "call the operator's Python function directly",
    only_warns=True,
)


_SCRIPTED_VIEWS = ("aten::select", "aten::slice")
_DEFINITION = re.compile(r"^\s*def (\w+)", re.MULTILINE)
SOURCE_RANGE = re.compile(r'File "(.+)", line (\d+)')


def is_generator(code: CodeType) -> bool:
    """Or a coroutine."""
    return bool(code.co_flags & SUSPENDS)


def has_for(code: CodeType) -> bool:
    return any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))


def has_loop(code: CodeType) -> bool:
    jumps = (i for i in dis.get_instructions(code) if i.opcode in dis.hasjrel + dis.hasjabs)
    # The jump that is left out is how `await` and `yield from` wait.
    return any(j.argval <= j.offset and j.opname != "JUMP_BACKWARD_NO_INTERRUPT" for j in jumps)


def _is_recurrence(loop: ast.For | ast.While) -> bool:
    collectors = names.names_in(part for parts in names.collected_in(loop) for part in parts)
    subscripts = [node for node in ast.walk(loop) if isinstance(node, ast.Subscript)]
    filled = names.names_in(node.value for node in subscripts if isinstance(node.ctx, ast.Store))
    state = (names.carried_by(loop) | filled) - collectors
    is_counted = isinstance(loop, ast.For) or bool(subscripts)
    return is_counted and bool(state)


def _named_by(function: FunctionType) -> list[Any]:
    """Its globals and its closure, and what it may take from the classes and modules among them."""
    words = function.__code__.co_names
    cells = function.__closure__ or ()
    values = [
        *map(function.__globals__.get, words),
        *(get_place(c, "cell_contents") for c in cells),
    ]
    owners = [v for v in values if is_users_module(v) or issubclass(type(v), type)]
    members = (inspect.getattr_static(owner, word, None) for owner in owners for word in words)
    return values + [m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members]


def _with_helpers(function: Any, depth: int = DEEPEST_HELPER) -> Iterator[FunctionType]:
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if isinstance(function, FunctionType) and not is_library_code(function):
        yield function
        for helper in _named_by(function) if depth else []:
            yield from _with_helpers(helper, depth - 1)


def reaches_loop(function: Any) -> bool:
    """Whether it has any loop, here or in a helper."""
    return any(has_loop(each.__code__) for each in _with_helpers(function))


def recurrence_in(function: Any) -> Place | None:
    """The first loop, here or in a helper, in which a step reads what the one before it left."""
    for each in _with_helpers(function):
        for node in ast.walk(definition_of(each) or ast.Pass()):
            if isinstance(node, ast.For | ast.While) and _is_recurrence(node):
                return Place(Line(each.__code__.co_filename, node.lineno), each.__name__)
    return None


def recurrence_in_operator(name: str) -> Place | None:
    definition = custom_ops.OPDEFS.get(name)
    return None if definition is None else recurrence_in(definition._init_fn)


def in_torchscript(obstacle: str) -> Refusal:
    return Refusal(
        f"it is inside TorchScript, with {obstacle}",
        "remove `torch.jit.script` from the code that holds the loop, or set PYTORCH_JIT=0",
        only_warns=True,
    )


def holds_tensors(kind: Any) -> bool:
    """Of a type of TorchScript's."""
    return kind.kind() == "TensorType" or any(map(holds_tensors, kind.containedTypes()))


def _has_scripted_state(loop: Any) -> bool:
    body = next(loop.blocks())
    nodes, made = list(body.nodes()), {v.unique() for n in body.nodes() for v in n.outputs()}
    stored = [node.inputsAt(1) for node in body.findAllNodes("prim::SetAttr")]
    for before, after in zip(list(body.inputs())[1:], list(body.outputs())[1:], strict=True):
        is_sum = after.node().kind() in ("aten::add", "aten::add_") and len(before.uses()) == 1
        if not (is_sum and before.uses()[0].user == after.node()):
            stored.append(after)
    # Tensors and lists from before the loop, that a step both changes and reads.
    for node in nodes:
        is_in_place = node.kind().endswith("_") and not node.kind().endswith("__")
        if is_in_place or node.kind() in ("aten::append", "aten::_set_item"):
            holder = node.inputsAt(0)
            while holder.unique() in made and holder.node().kind() in _SCRIPTED_VIEWS:
                holder = holder.node().inputsAt(0)
            is_outer = holder.node().owningBlock().owningNode() != loop
            if is_outer and sum(use.user in nodes for use in holder.uses()) > 1:
                stored.append(holder)
    return any(holds_tensors(value.type()) for value in stored)


def _place_of_scripted(loop: Any) -> Place:
    """The caller's, if the loop's source is not at hand."""
    if (found := SOURCE_RANGE.search(loop.sourceRange())) is not None:
        line = Line(found[1], int(found[2]))
        if functions := _DEFINITION.findall("".join(linecache.getlines(line.file)[: line.number])):
            return Place(line, functions[-1])
    return user_place()


def inlined_graph(scripted: Any) -> Any:
    """Its nodes live only as long as it does."""
    graph, size = scripted.inlined_graph, 0
    # With TorchScript's optimiser off, one pass inlines only the outermost calls.
    while size != (size := len(str(graph))):
        torch._C._jit_pass_inline(graph)
    return graph


def scripted_recurrence(graph: Any) -> Place | None:
    """The first of its loops that leaves a tensor for the next step, other than a sum."""
    loop = next(filter(_has_scripted_state, graph.findAllNodes("prim::Loop")), None)
    return None if loop is None else _place_of_scripted(loop)
