"""Changes through `.data`, which autograd does not see.

Backward reads a parameter's last values, for all steps. So a step may change its data only to what
it is already, as a clamp does from the second step on.
"""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._errors import Refusal
from loopfuse._plan.recording import operands_of

_CHANGES_DATA = Refusal(
    "the step changes the `data` of a tensor that autograd may have saved",
    "assign to a variable, in the place of `data`",
)


def _owner_of(interpreter: Interpreter, value: Any) -> Tensor | None:
    """The tensor whose `.data` the value is, if any."""
    if not isinstance(value, Tensor):
        return None
    return interpreter.data_of.get(interpreter.recorder.index(value))


def is_of_parameter(interpreter: Interpreter, value: Any) -> bool:
    """Whether it is the `.data` of a tensor that is being trained."""
    read = interpreter.world.outside.get(id(_owner_of(interpreter, value)))
    is_trained = read is not None and read.real.is_leaf and read.real.requires_grad
    return is_trained and interpreter.recorder.tracks_grad


def _require_unchanged(interpreter: Interpreter, old: Tensor, new: Tensor) -> None:
    if old.shape != new.shape or not interpreter.truth((old.detach() == new.detach()).all()):
        raise _CHANGES_DATA.copy()


def edit(interpreter: Interpreter, data: Tensor, edited: Tensor, operands: list[Any]) -> Tensor:
    """An edit in place of a parameter's `.data`, which has been made on a copy."""
    recorder, owner = interpreter.recorder, _owner_of(interpreter, data)
    assert owner is not None
    _require_unchanged(interpreter, data, edited)
    if recorder.may_have_gradient(operands):  # `data` now has their history
        recorder.alias(data, edited)
        recorder.note_copy(edited, owner)
        recorder.with_new_data.add(recorder.index(edited))
        interpreter.data_of[recorder.index(edited)] = owner
    return data


def assign(interpreter: Interpreter, owner: Tensor, value: Tensor) -> None:
    """`owner.data = value`."""
    recorder = interpreter.recorder
    if _owner_of(interpreter, value) is owner:
        return  # the end of `w.data += change`
    is_alike = (owner.shape, owner.dtype, owner.device) == (value.shape, value.dtype, value.device)
    if not is_alike or recorder.mask is not None or recorder.differentiates:
        raise _CHANGES_DATA.copy()
    if recorder.input_index(owner) in recorder.variables:
        _require_unchanged(interpreter, owner, value)
        recorder.with_new_data.update(map(recorder.index, (owner, value)))
        return
    users = operands_of(call for call in recorder.recording.calls if call.name != "aten::detach")
    is_saved = recorder.tracks_grad and recorder.index(owner) in users
    if is_saved or not recorder.is_new(owner) or any(map(recorder.is_input, (owner, value))):
        raise _CHANGES_DATA.copy()
    with torch.set_grad_enabled(recorder.tracks_grad):
        replacement = owner.clone()
    with torch.no_grad():
        replacement.copy_(value.detach())
    recorder.note_copy(replacement, value)
    recorder.with_new_data.add(recorder.index(value))
    with recorder.paused():
        owner.data = replacement
    recorder.alias(owner, replacement)
    interpreter.data_of = {i: of for i, of in interpreter.data_of.items() if of is not owner}
