"""`copy.copy` and `copy.deepcopy` in a step."""

from typing import Any

from torch import Tensor

from loopfuse._capture.interpreter import containers
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, iterate
from loopfuse._capture.interpreter.members import own_method
from loopfuse._capture.interpreter.values import is_number
from loopfuse._capture.tracing.compounds import form_of, places_of
from loopfuse._plan.places import CONTAINERS, MISSING, is_constant


def shallow(interpreter: Interpreter, value: Any) -> Any:
    if is_constant(value) or is_number(value) or type(value) is tuple:
        return value
    if (method := own_method(interpreter, value, "__copy__")) is not MISSING:
        return interpreter.call(method)
    # Other hooks of `copy`, and a subclass's own way of adding entries, are not followed.
    hooks = (
        "__new__",
        "__reduce_ex__",
        "__reduce__",
        "__getstate__",
        "__setstate__",
        "__getattr__",
    )
    is_subclass = isinstance(value, CONTAINERS) and type(value) not in CONTAINERS
    has_hook = any(own_method(interpreter, value, name) is not MISSING for name in hooks)
    if is_subclass or has_hook or (places := places_of(interpreter.world, value)) is None:
        raise containers.unknown_call("copy")
    parts = [interpreter.world.read(*place) for place in places]
    return interpreter.world.made(form_of(value, places).build(parts))


def deep(interpreter: Interpreter, value: Any) -> Any:
    """Of tensors without gradients, and of the built-in containers."""
    recorder, copies = interpreter.recorder, {}

    def copied(part: Any) -> Any:
        if is_constant(part) or is_number(part):
            return part
        if id(part) not in copies:
            copies[id(part)] = copy_of_new(part)
        return copies[id(part)]

    def copy_of_new(part: Any) -> Any:
        if type(part) is dict:
            items = items_of(interpreter, part)
            if all(is_constant(key) for key, _ in items):
                return interpreter.world.made({key: copied(item) for key, item in items})
        if type(part) in (list, tuple):
            return interpreter.world.made(type(part)(map(copied, iterate(interpreter, part))))
        if interpreter.call(type, part) is Tensor:
            recorder.derivatives.begin_reading_flags()
            read = interpreter.world.outside.get(id(part))
            if read is not None:
                interpreter.world.tests.append((read, _has_more_than_values, False))
            if not part.requires_grad and not (read and _has_more_than_values(read.real)):
                return part.clone()
        raise containers.unknown_call("deepcopy")

    result = copied(value)
    tensors = [each for each in copies.values() if isinstance(each, Tensor)]
    for tensor in tensors if len(tensors) > 1 else []:
        recorder.freeze(tensor)  # in eager, the copies of two views still share their memory
    return result


def _has_more_than_values(tensor: Tensor) -> bool:
    return bool(vars(tensor)) or (tensor.is_leaf and tensor.grad is not None)
