"""Takes containers and plain objects apart, and makes others like them."""

import collections
import inspect
from collections.abc import Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from loopfuse._capture.tracing.world import World
from loopfuse._plan.places import Attribute


def _is_plain_object(value: Any) -> bool:
    kind = type(value)
    is_ours = str(kind.__module__).startswith("loopfuse")
    is_python = inspect.getattr_static(kind, "__new__") is object.__dict__["__new__"]
    return kind is SimpleNamespace or (is_python and not is_ours and kind.__module__ != "builtins")


def places_of(world: World, value: Any) -> list[tuple[Any, Any]] | None:
    """Every place in a container or plain object, or None if it is neither."""
    kind = type(value)
    is_record = isinstance(value, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))
    if kind in (tuple, list, dict, collections.OrderedDict) or is_record:
        return [(value, key) for key in world.keys(value)]
    if not _is_plain_object(value):
        return None
    members = inspect.getmembers(kind, lambda member: isinstance(member, MemberDescriptorType))
    places: list[tuple[Any, Any]] = [(value, name) for name, _ in members if name != "__dict__"]
    if hasattr(value, "__dict__"):
        own = world.read(value, Attribute("__dict__"))
        places += [(own, key) for key in world.keys(own)]
    return places


def build(kind: Any, keys: list[Any], parts: Sequence[Any]) -> Any:
    if issubclass(kind, dict):
        return kind(zip(keys, parts, strict=True))
    if issubclass(kind, list | tuple):
        return tuple.__new__(kind, parts) if hasattr(kind, "_make") else kind(parts)
    instance = kind.__new__(kind)
    for key, part in zip(keys, parts, strict=True):
        object.__setattr__(instance, key, part)
    return instance


def parts_of(world: World, value: Any) -> list[tuple[Any, Any]] | None:
    """The key and the present value of each of its places."""
    places = places_of(world, value)
    return None if places is None else [(key, world.read(holder, key)) for holder, key in places]
