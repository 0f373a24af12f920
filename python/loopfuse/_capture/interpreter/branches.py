"""Branches that alternate (`if t % k == 0`): both sides are recorded, and a mask picks."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.tracing.scope import Scope, Undecided
from loopfuse._capture.tracing.world import Write
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan.places import MISSING
from loopfuse._plan.scalars import Scalar, choose


def _run_masked(
    interpreter: Interpreter, taken: Any, side: Callable[[], Any]
) -> tuple[Any, dict[tuple[int, Any], Write]]:
    world, buffers, outer = interpreter.world, interpreter.buffers, interpreter.buffers.mask
    buffers.mask = taken if outer is None else world.compute(operator.and_, outer, taken)
    mark, made = len(world.journal), len(interpreter.recorder.recording.tensors)
    with interpreter.recorder.setting(mask=buffers.mask, mask_start=made):
        value = side()
    buffers.mask = outer
    return value, world.take_back(mark)


def _flag(interpreter: Interpreter, condition: Scalar) -> Tensor:
    """One input for each condition, so that the core can tell which branches go together."""
    flags = interpreter.recorder.flags
    if condition not in flags:
        flags[condition] = as_tensor(interpreter, condition, torch.bool)
    return flags[condition]


def _merge(interpreter: Interpreter, condition: Scalar, yes: Any, no: Any) -> Any:
    if yes is no:
        return yes
    if isinstance(yes, Tensor) and isinstance(no, Tensor):
        if (yes.shape, yes.dtype) == (no.shape, no.dtype):
            merged = interpreter.recorder.branch(_flag(interpreter, condition), yes, no)
            for side in (yes, no):
                interpreter.recorder.note_copy(merged, side)
                interpreter.recorder.freeze(side)
            return merged
    elif all(isinstance(side, Scalar | int | float) for side in (yes, no)):
        return interpreter.world.compute(choose, condition, yes, no)
    elif type(yes) is type(no) is tuple:
        pairs = zip(iterate(interpreter, yes), iterate(interpreter, no), strict=True)
        return tuple(_merge(interpreter, condition, *pair) for pair in pairs)
    raise StepsDiffer(
        "two alternating branches leave different kinds of value",
        "give the variable one shape and dtype on both sides",
    )


def run_both(
    interpreter: Interpreter,
    condition: Scalar,
    scope: Scope,
    yes: Callable[[], Any],
    no: Callable[[], Any],
) -> Any:
    world = interpreter.world
    yes_value, yes_writes = _run_masked(interpreter, condition, yes)
    no_value, no_writes = _run_masked(interpreter, world.compute(operator.not_, condition), no)
    for place, (holder, key, _) in (yes_writes | no_writes).items():
        if id(holder) in world.finished_frames:
            continue
        if scope.is_temporary(holder, key) and place not in world.writes:
            before: Any = MISSING  # a temporary: what an earlier step left in it does not matter
        elif place in yes_writes and place in no_writes:
            before = MISSING
        else:
            before = world.read(holder, key)
        sides = [
            writes[place].value if place in writes else before for writes in (yes_writes, no_writes)
        ]
        if not any(side is MISSING or isinstance(side, Undecided) for side in sides):
            world.write(holder, key, _merge(interpreter, condition, *sides))
        elif scope.is_temporary(holder, key) or (holder is scope.variables and scope.live is None):
            world.write(holder, key, Undecided())
        else:
            raise Refusal(
                f"`{key}` is set at some steps only",
                "give it a value of the same shape before the loop",
            )
    return _merge(interpreter, condition, yes_value, no_value)
