"""Branches that alternate (`if t % k == 0`): both sides are recorded, and a mask picks."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._capture.interpreter import operators
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.tracing.compounds import form_of, parts_of, places_of
from loopfuse._capture.tracing.recorder import Side
from loopfuse._capture.tracing.scope import Scope, Undecided
from loopfuse._capture.tracing.world import Merge, Write
from loopfuse._errors import RecordingRaised, Refusal, StepsDiffer
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.scalars import Scalar, choose, is_late, value_of, varies

MANY_CALLS = 6  # on one side: with fewer, skipping them gains less than their condition costs
_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution")}

_UNLIKE_SIDES = StepsDiffer(
    "two alternating branches leave different kinds of value",
    "give the variable one shape and dtype on both sides",
)


def _as_alike(interpreter: Interpreter, *sides: Any) -> Sequence[Any]:
    """In a solver's function, which cannot guess, a number may stand beside a 0-d tensor."""
    tensor = next((side for side in sides if isinstance(side, Tensor)), None)
    if tensor is None or tensor.dim() > 0 or not interpreter.world.hints.is_evaluation:
        return sides
    kinds = (int, float) if tensor.is_floating_point() else (int,) * (tensor.dtype is torch.int64)
    return [
        as_tensor(interpreter, side, tensor.dtype).to(tensor.device).clone()
        if type(value_of(side)) in kinds
        else side
        for side in sides
    ]


class _Branch:
    def __init__(self, interpreter: Interpreter, condition: Scalar) -> None:
        self._interpreter, self._condition = interpreter, condition
        self._world, self._recorder = interpreter.world, interpreter.recorder
        self._merged: dict[tuple[int, int], Any] = {}  # objects, by the identities of their sides

    def _flag(self) -> Tensor:
        """One input for each condition, so that the core can tell which branches go together."""
        flags = self._recorder.flags
        if self._condition not in flags:
            flags[self._condition] = as_tensor(self._interpreter, self._condition, torch.bool)
        return flags[self._condition]

    def run(self, body: Callable[[], Any], is_yes: bool) -> tuple[Any, dict[Any, Write]]:
        """The value of one side, and its writes to what was there before, which are undone."""
        world, recorder, buffers = self._world, self._recorder, self._interpreter.buffers
        taken = self._condition if is_yes else world.compute(operator.not_, self._condition)
        outer, older, mark = buffers.mask, world.fresh, len(world.journal)
        buffers.mask = taken if outer is None else world.compute(operator.and_, outer, taken)
        world.fresh = {}
        side = Side(self._flag, is_yes, len(recorder.recording.tensors))
        with recorder.setting(mask=buffers.mask, sides=(side, *recorder.sides)):
            try:
                value = body()
            except Exception as error:
                if not self._interpreter.is_foreseen(error):
                    raise
                # The step must not handle it, and so go on as if it always took this side.
                reason = f"recording the step raised {type(error).__name__}: {error}"
                raise RecordingRaised(reason, "test for that case with `if`") from None
        buffers.mask, world.fresh = outer, older | world.fresh
        self._note_if_costly(side)
        return value, world.take_back(mark)

    def _note_if_costly(self, side: Side) -> None:
        """Then the core should know that the side's outputs are not wanted at every step."""
        recorder = self._recorder
        made = range(side.start, len(recorder.recording.tensors))
        calls = [c for c in recorder.recording.calls if any(t in made for t in c.results)]
        is_costly = len(calls) >= MANY_CALLS or any(call.name in _PRODUCTS for call in calls)
        if is_costly and (self._condition in recorder.flags or not is_late(self._condition)):
            recorder.costly_sides.append((made, recorder.index(self._flag()), side.is_yes))

    def merge(self, yes: Any, no: Any) -> Any:
        if yes is no:
            return yes
        yes, no = _as_alike(self._interpreter, yes, no)
        if isinstance(yes, Tensor) and isinstance(no, Tensor):
            return self._merge_tensors(yes, no)
        if all(isinstance(side, Scalar | int | float) for side in (yes, no)):
            return self._world.compute(choose, self._condition, yes, no)
        if type(yes) is not type(no) or isinstance(yes, nn.Module):
            raise _UNLIKE_SIDES.copy()
        if (id(yes), id(no)) not in self._merged:
            self._merged[id(yes), id(no)] = MISSING  # and so it stays, if they contain themselves
            self._merged[id(yes), id(no)] = self._merge_parts(yes, no)
        if (merged := self._merged[id(yes), id(no)]) is MISSING:
            raise _UNLIKE_SIDES.copy()
        return merged

    def _merge_tensors(self, yes: Tensor, no: Tensor) -> Tensor:
        if (yes.shape, yes.dtype) != (no.shape, no.dtype):
            raise _UNLIKE_SIDES.copy()
        merged = self._recorder.branch(self._flag(), yes, no)
        for side in (yes, no):
            self._recorder.note_copy(merged, side)
            self._recorder.freeze(side)
        return merged

    def _merge_parts(self, yes: Any, no: Any) -> Any:
        """MISSING if they differ in structure."""
        world = self._world
        if is_constant(yes):
            return (
                yes if isinstance(yes, str | torch.Size | torch.device) and yes == no else MISSING
            )
        places, others = places_of(world, yes), places_of(world, no)
        if places is None or others is None or form_of(yes, places) != form_of(no, others):
            return MISSING
        first, second = parts_of(world, yes) or [], parts_of(world, no) or []
        parts = [self.merge(a, b) for (_, a), (_, b) in zip(first, second, strict=True)]
        merged = form_of(yes, places).build(parts)
        if not isinstance(merged, tuple):  # see planning/merge_plan.py
            world.merges.append(Merge((merged, yes, no), [parts_of(world, merged), first, second]))
        return merged


def either(interpreter: Interpreter, condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, for values that are there already."""
    if varies(condition):
        yes, no = _as_alike(interpreter, yes, no)
    are_tensors = isinstance(yes, Tensor) and isinstance(no, Tensor)
    if varies(condition) and are_tensors and (yes.shape, yes.dtype) == (no.shape, no.dtype):
        return _Branch(interpreter, condition).merge(yes, no)
    return yes if interpreter.truth(condition) else no


def short_circuit(
    interpreter: Interpreter,
    node: Any,
    scope: Scope,
    value: Any,
    stops_on: bool,
    go_on: Callable[[], Any],
) -> Any:
    """`value or go_on()` if it `stops_on` true, and otherwise `value and go_on()`."""
    world, condition = interpreter.world, operators.condition(interpreter, value)
    if not (varies(condition) and node in world.hints.masked):
        branch = node if world.hints.is_evaluation else None
        return value if interpreter.truth(condition, branch) == stops_on else go_on()
    sides = (lambda: value, go_on)
    return run_both(interpreter, condition, scope, *(sides if stops_on else sides[::-1]))


def run_both(
    interpreter: Interpreter,
    condition: Scalar,
    scope: Scope,
    yes: Callable[[], Any],
    no: Callable[[], Any],
) -> Any:
    world, branch = interpreter.world, _Branch(interpreter, condition)
    yes_value, yes_writes = branch.run(yes, is_yes=True)
    no_value, no_writes = branch.run(no, is_yes=False)
    for place, (holder, key, _) in (yes_writes | no_writes).items():
        is_temporary = scope.is_temporary(holder, key)
        if is_temporary and place not in world.writes:
            before: Any = MISSING  # what an earlier step left in it does not matter
        elif place in yes_writes and place in no_writes:
            before = MISSING
        else:
            before = world.read(holder, key)
        sides = [
            writes[place].value if place in writes else before for writes in (yes_writes, no_writes)
        ]
        # Such a variable need not have a value, unless the step goes on to read it.
        may_be_dead = is_temporary or (holder is scope.variables and scope.live is None)
        if any(side is MISSING or isinstance(side, Undecided) for side in sides):
            if not may_be_dead:
                raise Refusal(
                    f"`{key}` is set at some steps only",
                    "give it a value of the same shape before the loop",
                )
            value = Undecided()
        else:
            try:
                value = branch.merge(*sides)
            except StepsDiffer as refusal:
                if not may_be_dead:
                    raise
                value = Undecided(refusal.copy())
        world.write(holder, key, value)
    return branch.merge(yes_value, no_value)
