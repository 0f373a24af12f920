"""Finds and binds what a class defines, in a way that guards see."""

import functools
import inspect
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.values import Bound
from loopfuse._capture.tracing.recalls import ListPart
from loopfuse._errors import Refusal
from loopfuse._plan.places import CONTAINERS, MISSING, Attribute, is_constant
from loopfuse._source.origins import is_users_function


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


def look_up(interpreter: Interpreter, classes: tuple[type, ...], name: str) -> Any:
    """What the first class that defines `name` defines, or MISSING."""
    world, member = interpreter.world, _find(classes, name)
    is_plain = member is not MISSING and not hasattr(type(member), "__get__")
    is_value = is_plain or isinstance(member, FunctionType)
    if is_value and classes[0].__mro__ == classes:
        return world.read(classes[0], name)  # through the subclass, so that a later override shows
    if classes[0].__module__ != "builtins":
        world.root("{key}", classes[0])
        world.test(classes[0], _StillFinds(classes, name, member))
    if is_value:
        return world.read(next(kind for kind in classes if name in vars(kind)), name)
    return member


def bind(interpreter: Interpreter, member: Any, receiver: Any, name: str) -> Any:
    if isinstance(member, FunctionType):
        return Bound(member, receiver)
    if isinstance(member, staticmethod):
        return inner_function(interpreter, member, "__func__")
    if isinstance(member, classmethod):
        return Bound(inner_function(interpreter, member, "__func__"), type(receiver))
    if isinstance(member, property) and type(member).__get__ is property.__get__:
        return interpreter.call(inner_function(interpreter, member, "fget"), receiver)
    if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
        if (value := interpreter.world.read(receiver, slot(receiver, name))) is MISSING:
            raise AttributeError(name)
        return value
    if type(member).__name__ == "_tuplegetter":
        return interpreter.world.read(receiver, type(receiver)._fields.index(name))
    if isinstance(member, torch.distributions.utils.lazy_property):
        with torch.enable_grad():
            value = interpreter.call(inner_function(interpreter, member, "wrapped"), receiver)
        interpreter.call(setattr, receiver, member.wrapped.__name__, value)
        return value
    if type(member) is functools.cached_property:
        value = interpreter.call(inner_function(interpreter, member, "func"), receiver)
        own = interpreter.world.read(receiver, Attribute("__dict__"))
        interpreter.world.write(own, member.attrname, value)
        return value
    if is_users_descriptor(member, "__get__"):
        return call_descriptor(interpreter, member, "__get__", receiver, type(receiver))
    if inspect.ismethoddescriptor(member) and callable(member):
        return Bound(getattr(member, "__name__", name), receiver)  # `__getattr__ = dict.get`
    if hasattr(type(member), "__get__"):
        raise Refusal(
            f"`{name}` is a {type(member).__name__}, which cannot be followed",
            "read it into a variable before the loop",
        )
    return member


def is_users_descriptor(member: Any, method: str) -> bool:
    return is_users_function(getattr(type(member), method, None))


def call_descriptor(interpreter: Interpreter, member: Any, method: str, *args: Any) -> Any:
    interpreter.world.root("{key}", member)
    return interpreter.call(special_method(interpreter, member, method), *args)


def slot(holder: Any, name: str) -> Attribute:
    """The key of an attribute that lives in no dict."""
    if isinstance(holder, dict) and name not in ("__dict__", "__class__", "default_factory"):
        raise Refusal(f"`{name}` is a slot of a dict", "remove `__slots__` from its class")
    return Attribute(name)


def inner_function(interpreter: Interpreter, descriptor: Any, name: str) -> Any:
    interpreter.world.root("{key}", descriptor)
    return interpreter.world.read(descriptor, name)


def refuse_list_part(value: Any) -> None:
    if isinstance(value, ListPart):
        raise Refusal(
            "the step looks through a long part of a list or queue that grows",
            "hand it to `torch.stack` or `torch.cat`, and index the result",
        )


def own_method(interpreter: Interpreter, owner: Any, name: str) -> Any:
    """As `special_method`, but MISSING unless it is written in Python."""
    is_ours = str(type(owner).__module__).startswith(("loopfuse._capture", "loopfuse._plan"))
    if (
        is_ours
        or isinstance(owner, torch.Tensor)
        or is_constant(owner)
        or type(owner) in CONTAINERS
    ):
        return MISSING
    method = special_method(interpreter, owner, name)
    function = method.function if isinstance(method, Bound) else method
    return MISSING if isinstance(function, str | BuiltinFunctionType) else method


def special_method(interpreter: Interpreter, owner: Any, name: str) -> Any:
    """The method that Python's syntax would call, or MISSING."""
    refuse_list_part(owner)
    member = look_up(interpreter, type(owner).__mro__, name)
    return MISSING if member is MISSING else bind(interpreter, member, owner, name)
