"""Sets. A step may read any, and edit those that it has made."""

from collections.abc import Iterable
from typing import Any

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate, key_of, plain
from loopfuse._errors import Refusal

_OF_AN_ELEMENT = {"add", "discard", "remove", "__contains__"}
_EDITS = {"add", "discard", "remove", "pop", "clear"}


def make(interpreter: Interpreter, values: Iterable[Any] = ()) -> set[Any]:
    members: set[Any] = interpreter.world.made(set())
    call_method(interpreter, members, "update", (values,))
    return members


def _guarded(interpreter: Interpreter, members: Any) -> Any:
    """One from outside may hold only constants."""
    return plain(interpreter, members) if interpreter.world.is_outside(members) else members


def _members(interpreter: Interpreter, values: Any) -> Any:
    """A set stays one, since the order of a result depends on that."""
    if type(values) in (set, frozenset):
        return _guarded(interpreter, values)
    return [key_of(interpreter, value) for value in iterate(interpreter, values)]


def call_method(
    interpreter: Interpreter, members: set[Any], name: str, args: tuple[Any, ...]
) -> Any:
    is_edit = (
        name in _EDITS
        or name.endswith("update")
        or name in ("__ior__", "__iand__", "__isub__", "__ixor__")
    )
    if is_edit and not interpreter.world.may_edit(members):
        raise Refusal("the step changes a set", "append to a list, and make the set after the loop")
    convert = key_of if name in _OF_AN_ELEMENT else _members
    operands = [convert(interpreter, arg) for arg in args]
    result = getattr(set, name)(_guarded(interpreter, members), *operands)
    shown = interpreter.world.shown
    return map(shown, result) if name == "__iter__" else shown(result)
