"""Takes containers and plain objects apart, and makes others like them."""

import inspect
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from loopfuse._capture.tracing.world import World
from loopfuse._plan.places import CONTAINERS, Attribute, get_place, set_place

_PLAIN_BASES = (object, SimpleNamespace, tuple, list, dict)
_DICT = Attribute("__dict__")


def native_base(kind: type) -> Any:
    """The built-in class that gives its instances their memory."""
    makers = (
        base for base in kind.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType
    )
    return next(makers)


def is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its entries and attributes."""
    return native_base(kind) in _PLAIN_BASES and not hasattr(kind, "__del__")


def _can_take_apart(kind: type) -> bool:
    is_opaque = str(kind.__module__).startswith(("loopfuse", "builtins"))
    has_own_length = isinstance(inspect.getattr_static(kind, "__len__", None), FunctionType)
    hides_elements = has_own_length and issubclass(kind, list | tuple)
    return is_plain_class(kind) and not is_opaque and not hides_elements


def _is_structure(value: Any) -> bool:
    """Such as the result of `torch.max`."""
    return isinstance(value, tuple) and hasattr(type(value), "n_fields")


def places_of(world: World, value: Any) -> list[tuple[Any, Any]] | None:
    """Every place in a container or plain object, or None if it is neither."""
    kind = type(value)
    if kind in (tuple, list, dict) or _is_structure(value):
        return [(value, key) for key in world.keys(value)]
    if not _can_take_apart(kind):
        return None
    places = [(value, key) for key in world.keys(value)] if isinstance(value, CONTAINERS) else []
    members = inspect.getmembers(kind, lambda member: isinstance(member, MemberDescriptorType))
    places += [(value, Attribute(name)) for name, _ in members if name != "__dict__"]
    if kind.__dictoffset__ and (own := world.read(value, _DICT)) is not value:
        places += [(own, key) for key in world.keys(own)]
    return places


class Form(NamedTuple):
    """All of a container or plain object but the values in its places."""

    kind: Any
    keys: list[Any]  # of its entries
    attributes: list[str]
    is_own_dict: bool  # after `self.__dict__ = self`

    def build(self, parts: Sequence[Any]) -> Any:
        """It runs none of the class's code, which the recorded step has been through."""
        kind, count = self.kind, len(self.keys)
        if kind in (tuple, list) or hasattr(kind, "n_fields"):
            return kind(parts)
        if kind is dict:
            return dict(zip(self.keys, parts, strict=True))
        base = native_base(kind)
        instance = base.__new__(kind, parts[:count]) if base is tuple else base.__new__(kind)
        if base is list:
            list.extend(instance, parts[:count])
        for key, part in zip(self.keys if issubclass(base, dict) else [], parts, strict=False):
            set_place(instance, key, part)
        for name, part in zip(self.attributes, parts[count:], strict=True):
            if isinstance(name, Attribute):
                set_place(instance, name, part)
            else:
                get_place(instance, _DICT)[name] = part
        if self.is_own_dict:
            set_place(instance, _DICT, instance)
        return instance


def form_of(value: Any, places: list[tuple[Any, Any]]) -> Form:
    count = sum(holder is value and not isinstance(key, Attribute) for holder, key in places)
    keys = [key for _, key in places]
    is_own_dict = type(value).__dictoffset__ != 0 and get_place(value, _DICT) is value
    return Form(type(value), keys[:count], keys[count:], is_own_dict)


def parts_of(world: World, value: Any) -> list[tuple[Any, Any]] | None:
    """The key and the present value of each of its places."""
    places = places_of(world, value)
    return None if places is None else [(key, world.read(holder, key)) for holder, key in places]
