"""Attribute access, taken apart into reads and writes of places."""

import enum
import inspect
from dataclasses import dataclass
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from loopfuse._capture import tensors
from loopfuse._capture.scalars import Scalar
from loopfuse._capture.world import MISSING, Attribute, is_constant
from loopfuse._errors import Refusal
from loopfuse._twin import Twin

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter


@dataclass
class Bound:
    """A method with its receiver. A name stands for a method that is written in C."""

    function: Any
    receiver: Any


@dataclass
class Partial:
    """A functools.partial that the step made, whose function may be one of these classes."""

    func: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class Super:
    start: type
    receiver: Any


def _find(classes: tuple[type, ...], name: str) -> Any:
    for kind in classes:
        if name in kind.__dict__:
            return kind.__dict__[name]
    return MISSING


@dataclass(frozen=True, eq=False)
class _StillFinds:
    """A test for a guard. It keeps the member alive, so that no other can take its identity."""

    classes: tuple[type, ...]
    name: str
    member: Any

    def __call__(self, _: type) -> bool:
        return _find(self.classes, self.name) is self.member

    def __eq__(self, other: object) -> bool:
        is_same_kind = isinstance(other, _StillFinds)
        return is_same_kind and (self.classes, self.name) == (other.classes, other.name)  # type: ignore[attr-defined]


def _look_up(run: "Interpreter", classes: tuple[type, ...], name: str) -> Any:
    """What the first class that defines `name` defines, or MISSING."""
    world, member = run.world, _find(classes, name)
    is_plain = member is not MISSING and not hasattr(type(member), "__get__")
    if is_plain or isinstance(member, FunctionType):
        # Read through the most derived class, so that a later override shows too.
        owner = next(kind for kind in classes if name in vars(kind))
        return world.read(classes[0] if classes[0].__mro__ == classes else owner, name)
    if classes[0].__module__ != "builtins":
        world.root("{key}", classes[0])
        world.test(classes[0], _StillFinds(classes, name, member))
    return member


def _bind(run: "Interpreter", member: Any, receiver: Any, name: str) -> Any:
    if isinstance(member, FunctionType):
        return Bound(member, receiver)
    if isinstance(member, staticmethod):
        return _inner_function(run, member, "__func__")
    if isinstance(member, classmethod):
        return Bound(_inner_function(run, member, "__func__"), type(receiver))
    if isinstance(member, property) and type(member).__get__ is property.__get__:
        return run.call(_inner_function(run, member, "fget"), receiver)
    if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
        if (value := run.world.read(receiver, Attribute(name))) is MISSING:
            raise AttributeError(name)
        return value
    if type(member).__name__ == "_tuplegetter":
        return run.world.read(receiver, type(receiver)._fields.index(name))
    if isinstance(member, torch.distributions.utils.lazy_property) and not run.world.is_outside(
        receiver
    ):
        return getattr(receiver, name)
    if inspect.ismethoddescriptor(member) and callable(member):
        return Bound(name, receiver)
    if hasattr(type(member), "__get__"):
        raise Refusal(
            f"`{name}` is a {type(member).__name__}, which cannot be followed",
            "read it into a variable before the loop",
        )
    return member


def _inner_function(run: "Interpreter", descriptor: Any, name: str) -> Any:
    run.world.root("{key}", descriptor)
    return run.world.read(descriptor, name)


def special_method(run: "Interpreter", owner: Any, name: str) -> Any:
    """The method that Python's syntax would call, or MISSING."""
    member = _look_up(run, type(owner).__mro__, name)
    return MISSING if member is MISSING else _bind(run, member, owner, name)


def _instance_dict(run: "Interpreter", owner: Any) -> Any:
    has_dict = type(owner).__dictoffset__ != 0 and not isinstance(owner, type)
    return run.world.read(owner, Attribute("__dict__")) if has_dict else None


def _module_member(run: "Interpreter", module: nn.Module, name: str) -> Any:
    """What nn.Module.__getattr__ does."""
    for table in ("_parameters", "_buffers", "_modules"):
        entries = run.world.read(_instance_dict(run, module), table)
        if entries is not MISSING and (value := run.world.read(entries, name)) is not MISSING:
            return value
    raise AttributeError(name)


def _class_attribute(run: "Interpreter", kind: type, classes: tuple[type, ...], name: str) -> Any:
    member = _look_up(run, classes, name)
    if member is vars(torch.autograd.Function)["apply"]:
        return Bound(name, kind)
    if isinstance(member, classmethod):
        return Bound(_inner_function(run, member, "__func__"), kind)
    if classes != kind.__mro__:
        return _bind(run, member, kind, name) if isinstance(member, staticmethod) else member
    if (value := run.world.read(kind, name)) is MISSING:
        raise AttributeError(name)
    return value


def attribute(run: "Interpreter", owner: Any, name: str) -> Any:
    world = run.world
    if isinstance(owner, Tensor):
        return tensors.tensor_attribute(run, owner, name)
    if isinstance(owner, Super) and isinstance(owner.receiver, type):
        classes = owner.receiver.__mro__
        return _class_attribute(
            run, owner.receiver, classes[classes.index(owner.start) + 1 :], name
        )
    if isinstance(owner, Super):
        classes = type(owner.receiver).__mro__
        member = _look_up(run, classes[classes.index(owner.start) + 1 :], name)
        if member is MISSING:
            raise AttributeError(name)
        return _bind(run, member, owner.receiver, name)
    if isinstance(owner, type):
        return _class_attribute(run, owner, owner.__mro__, name)
    if isinstance(owner, ModuleType):
        if (value := world.read(owner, name)) is MISSING:
            raise AttributeError(name)
        return value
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
    if isinstance(owner, Bound | Super) or type(owner).__module__.startswith("loopfuse._capture"):
        if not hasattr(owner, "answer"):
            raise Refusal(
                f"the step inspects `{name}` of a function",
                "read it into a variable before the loop",
            )
        return owner.answer(name)
    if name == "__class__":
        return owner.__class__
    if isinstance(inspect.getattr_static(type(owner), "__getattribute__"), FunctionType):
        raise Refusal(
            f"{type(owner).__name__} overrides __getattribute__",
            "read its attributes into variables before the loop",
        )
    member = _look_up(run, type(owner).__mro__, name)
    own = None if hasattr(type(member), "__set__") else _instance_dict(run, owner)
    if own is not None and (value := world.read(own, name)) is not MISSING:
        return value
    if member is not MISSING:
        return _bind(run, member, owner, name)
    fallback = special_method(run, owner, "__getattr__")
    if fallback is MISSING:
        raise AttributeError(name)
    return run.call(fallback, name)


def set_attribute(run: "Interpreter", owner: Any, name: str, value: Any) -> None:
    if name == "data" and isinstance(owner, Tensor) and tensors.owner_of_data(run, value) is owner:
        return  # the end of `w.data += change`
    if isinstance(owner, Tensor | Scalar):
        raise Refusal(
            f"the step sets `{name}` on a {type(owner).__name__}",
            "keep that value in a variable of its own",
        )
    if isinstance(owner, type | ModuleType):
        run.world.write(owner, name, value)
    else:
        run.call(special_method(run, owner, "__setattr__"), name, value)


def set_directly(run: "Interpreter", owner: Any, name: str, value: Any) -> None:
    """What object.__setattr__ does."""
    member = _look_up(run, type(owner).__mro__, name)
    if isinstance(member, property):
        run.call(_inner_function(run, member, "fset"), owner, value)
    elif isinstance(member, MemberDescriptorType):
        run.world.write(owner, name, value)
    elif hasattr(type(member), "__set__") or (own := _instance_dict(run, owner)) is None:
        raise Refusal(
            f"setting `{name}` on a {type(owner).__name__} cannot be followed",
            "keep the value in a variable, and set it after the loop",
        )
    else:
        run.world.write(own, name, value)


def _set_on_module(run: "Interpreter", module: nn.Module, name: str, value: Any) -> None:
    """What nn.Module.__setattr__ does."""
    world, own = run.world, _instance_dict(run, module)
    read = world.outside.get(id(value))
    registers = isinstance(read.real if read else value, nn.Parameter | nn.Module)
    tables = {table: world.read(own, table) for table in ("_parameters", "_modules", "_buffers")}
    if registers or any(world.holds(tables[table], name) for table in ("_parameters", "_modules")):
        raise Refusal(
            f"the step replaces the parameter or submodule `{name}`",
            "keep the changing tensor in a plain attribute or a buffer",
        )
    if not world.holds(tables["_buffers"], name):
        set_directly(run, module, name, value)
    elif value is None or isinstance(value, Tensor):
        world.write(tables["_buffers"], name, value)
    else:
        raise TypeError(f"the buffer {name} must be a tensor")


def _twin_member(run: "Interpreter", twin: Twin, name: str) -> Any:
    return run.call(attribute(run, Super(Twin, twin), "__getattr__"), name)


# Methods of nn.Module that are quicker to restate than to interpret.
MODULE_METHODS: dict[Any, Any] = {
    nn.Module.__getattr__: _module_member,
    nn.Module.__setattr__: _set_on_module,
    Twin.__getattr__: _twin_member,
}
