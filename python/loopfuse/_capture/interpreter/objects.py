"""Attribute access, taken apart into reads and writes of places."""

import enum
import threading
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._capture.interpreter import data_edits, numpy_calls, tensors, text
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.members import (
    bind,
    call_descriptor,
    inner_function,
    is_users_descriptor,
    look_up,
    slot,
    special_method,
)
from loopfuse._capture.interpreter.values import Bound, Super
from loopfuse._errors import Refusal
from loopfuse._plan.generators import is_generator
from loopfuse._plan.places import MISSING, Attribute, hides_places, is_constant
from loopfuse._plan.scalars import Scalar, is_array, value_of
from loopfuse._twin import Twin

_DELETES = Refusal("the step deletes part of an object", "assign None to the attribute instead")


def _instance_dict(interpreter: Interpreter, owner: Any) -> Any:
    has_dict = type(owner).__dictoffset__ != 0 and not isinstance(owner, type)
    has_dict |= isinstance(owner, threading.local)  # one for each thread
    return interpreter.world.read(owner, Attribute("__dict__")) if has_dict else None


def _module_member(interpreter: Interpreter, module: nn.Module, name: str) -> Any:
    """What nn.Module.__getattr__ does."""
    for table in ("_parameters", "_buffers", "_modules"):
        entries = interpreter.world.read(_instance_dict(interpreter, module), table)
        if (
            entries is not MISSING
            and (value := interpreter.world.read(entries, name)) is not MISSING
        ):
            return value
    raise AttributeError(name)


def _class_attribute(
    interpreter: Interpreter, kind: type, classes: tuple[type, ...], name: str
) -> Any:
    member = look_up(interpreter, classes, name)
    if member is vars(torch.autograd.Function)["apply"]:
        return Bound(name, kind)
    if isinstance(member, classmethod):
        return Bound(inner_function(interpreter, member, "__func__"), kind)
    if classes != kind.__mro__:
        return bind(interpreter, member, kind, name) if isinstance(member, staticmethod) else member
    if (value := interpreter.world.read(kind, name)) is MISSING:
        raise AttributeError(name)
    return value


def attribute(interpreter: Interpreter, owner: Any, name: str) -> Any:
    world = interpreter.world
    if isinstance(owner, Tensor):
        return tensors.tensor_attribute(interpreter, owner, name)
    if isinstance(owner, Super) and isinstance(owner.receiver, type):
        classes = owner.receiver.__mro__
        return _class_attribute(
            interpreter, owner.receiver, classes[classes.index(owner.start) + 1 :], name
        )
    if isinstance(owner, Super):
        classes = type(owner.receiver).__mro__
        member = look_up(interpreter, classes[classes.index(owner.start) + 1 :], name)
        if member is MISSING:
            raise AttributeError(name)
        return bind(interpreter, member, owner.receiver, name)
    if isinstance(owner, type):
        return _class_attribute(interpreter, owner, owner.__mro__, name)
    if isinstance(owner, ModuleType):
        if (value := world.read(owner, name)) is MISSING:
            raise AttributeError(name)
        return value
    if is_generator(owner) or text.is_reporting_method(owner, name):
        return Bound(name, owner)
    if text.is_reporting_method(owner, "set_postfix"):
        raise Refusal(f"the step uses `{name}` of a progress bar", "keep a count of your own")
    if is_array(value_of(owner)):
        return numpy_calls.attribute(interpreter, owner, name)
    if isinstance(owner, enum.Enum) and name not in ("name", "value"):
        world.root("{key}", owner)  # a member can have attributes and methods, as any object
    elif isinstance(owner, Scalar) or is_constant(owner):
        value = getattr(world.fix(owner), name)
        is_method = isinstance(value, BuiltinMethodType | MethodType)
        if not is_method and not is_constant(value):
            raise Refusal(
                f"`{name}` of a constant cannot be followed",
                "read it into a variable before the loop",
            )
        return Bound(name, world.fix(owner)) if is_method else value
    if isinstance(owner, Bound) and isinstance(owner.function, FunctionType):
        world.root("{key}", owner.function)
        parts = {"__func__": owner.function, "__self__": owner.receiver}
        return parts[name] if name in parts else attribute(interpreter, owner.function, name)
    if str(type(owner).__module__).startswith("loopfuse._capture"):
        if not hasattr(owner, "answer"):
            raise Refusal(
                f"the step inspects `{name}` of a function",
                "read it into a variable before the loop",
            )
        return owner.answer(name)
    if hides_places(owner) and owner.__class__ is not type(owner):
        raise Refusal(
            f"{type(owner).__name__} passes for another class",
            "read its attributes into variables before the loop",
        )
    try:
        if hides_places(owner):
            return interpreter.call(special_method(interpreter, owner, "__getattribute__"), name)
        return get_directly(interpreter, owner, name)
    except AttributeError:
        if (fallback := special_method(interpreter, owner, "__getattr__")) is MISSING:
            raise
    return interpreter.call(fallback, name)


def get_directly(interpreter: Interpreter, owner: Any, name: str) -> Any:
    """What object.__getattribute__ does."""
    if name == "__class__":
        return owner.__class__
    if name == "__dict__" and isinstance(owner, threading.local):
        return _instance_dict(interpreter, owner)
    member = look_up(interpreter, type(owner).__mro__, name)
    own = None if hasattr(type(member), "__set__") else _instance_dict(interpreter, owner)
    if own is not None and (value := interpreter.world.read(own, name)) is not MISSING:
        return value
    if member is not MISSING:
        return bind(interpreter, member, owner, name)
    has_python_lookup = hides_places(owner) or hasattr(type(owner), "__getattr__")
    if own is None and not has_python_lookup and hasattr(owner, name):  # as a weak proxy does
        raise Refusal(
            f"a {type(owner).__name__} finds `{name}` in a way of its own",
            "read it into a variable before the loop",
        )
    raise AttributeError(name)


def set_attribute(interpreter: Interpreter, owner: Any, name: str, value: Any) -> None:
    if name == "data" and isinstance(owner, Tensor) and isinstance(value, Tensor):
        data_edits.assign(interpreter, owner, value)
        return
    if name == "requires_grad" and isinstance(owner, Tensor):
        owner.requires_grad_(interpreter.world.fix(value))
        return
    if isinstance(owner, Tensor | Scalar):
        raise Refusal(
            f"the step sets `{name}` on a {type(owner).__name__}",
            "keep that value in a variable of its own",
        )
    if isinstance(owner, type | ModuleType):
        interpreter.world.write(owner, name, value)
    else:
        interpreter.call(special_method(interpreter, owner, "__setattr__"), name, value)


def set_directly(interpreter: Interpreter, owner: Any, name: str, value: Any) -> None:
    """What object.__setattr__ does."""
    member = look_up(interpreter, type(owner).__mro__, name)
    if isinstance(member, property):
        interpreter.call(inner_function(interpreter, member, "fset"), owner, value)
    elif isinstance(member, MemberDescriptorType):
        interpreter.world.write(owner, slot(owner, name), value)
    elif is_users_descriptor(member, "__set__"):
        call_descriptor(interpreter, member, "__set__", owner, value)
    elif name == "__dict__" and value is owner and interpreter.world.may_edit(owner):
        interpreter.world.write(owner, slot(owner, name), value)
    elif hasattr(type(member), "__set__") or (own := _instance_dict(interpreter, owner)) is None:
        raise Refusal(
            f"setting `{name}` on a {type(owner).__name__} cannot be followed",
            "keep the value in a variable, and set it after the loop",
        )
    else:
        interpreter.world.write(own, name, value)


def delete_attribute(interpreter: Interpreter, owner: Any, name: str) -> None:
    if isinstance(owner, Tensor | Scalar) or not interpreter.world.may_edit(owner):
        raise _DELETES.copy()
    interpreter.call(special_method(interpreter, owner, "__delattr__"), name)


def delete_directly(interpreter: Interpreter, owner: Any, name: str) -> None:
    """What object.__delattr__ does."""
    own = _instance_dict(interpreter, owner)
    has_member = look_up(interpreter, type(owner).__mro__, name) is not MISSING
    if own is None or has_member or is_constant(owner) or not interpreter.world.may_edit(own):
        raise _DELETES.copy()
    if dict.pop(own, name, MISSING) is MISSING:
        raise AttributeError(name)


def _set_on_module(interpreter: Interpreter, module: nn.Module, name: str, value: Any) -> None:
    """What nn.Module.__setattr__ does."""
    world, own = interpreter.world, _instance_dict(interpreter, module)
    read = world.outside.get(id(value))
    registers = isinstance(read.real if read else value, nn.Parameter | nn.Module)
    tables = {table: world.read(own, table) for table in ("_parameters", "_modules", "_buffers")}
    if (
        world.holds(tables["_parameters"], name)
        and world.read(tables["_parameters"], name) is value
    ):
        return  # as after `self.weight -= change`
    is_new = world.may_edit(module) and not any(
        world.holds(t, name) for t in (own, *tables.values())
    )
    if is_new and isinstance(value, nn.Module):
        world.write(tables["_modules"], name, value)
        return
    if registers or any(world.holds(tables[table], name) for table in ("_parameters", "_modules")):
        raise Refusal(
            f"the step replaces the parameter or submodule `{name}`",
            "keep the changing tensor in a plain attribute or a buffer",
        )
    if not world.holds(tables["_buffers"], name):
        set_directly(interpreter, module, name, value)
    elif value is None or isinstance(value, Tensor):
        world.write(tables["_buffers"], name, value)
    else:
        raise TypeError(f"the buffer {name} must be a tensor")


def _initialise_module(interpreter: Interpreter, module: nn.Module) -> Any:
    """For one that the step makes, such as a wrapper around a function."""
    if not interpreter.world.may_edit(module) or module.call_super_init:
        return NotImplemented
    nn.Module.__init__(module)
    for table in vars(module).values():
        interpreter.world.made(table)
    return None


def _register_buffer(
    interpreter: Interpreter, module: nn.Module, name: str, tensor: Any, persistent: Any = True
) -> Any:
    """Some neurons replace their state so."""
    world, own = interpreter.world, _instance_dict(interpreter, module)
    buffers, unsaved = (world.read(own, t) for t in ("_buffers", "_non_persistent_buffers_set"))
    is_kept_as_it_is = (name in world.test(unsaved, frozenset)) != interpreter.truth(persistent)
    if not (world.holds(buffers, name) and is_kept_as_it_is and isinstance(tensor, Tensor)):
        return NotImplemented
    world.write(buffers, name, tensor)
    return None


def _twin_member(interpreter: Interpreter, twin: Twin, name: str) -> Any:
    if name == "_loopfuse_origin":
        return None
    return interpreter.call(attribute(interpreter, Super(Twin, twin), "__getattr__"), name)


# Methods of nn.Module that are quicker to restate than to interpret.
MODULE_METHODS: dict[Any, Any] = {
    nn.Module.__getattr__: _module_member,
    nn.Module.__init__: _initialise_module,
    nn.Module.register_buffer: _register_buffer,
    nn.Module.__setattr__: _set_on_module,
    Twin.__getattr__: _twin_member,
}
