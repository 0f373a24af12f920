"""Describes the values that a step made, so that a launch can make them again."""

import collections
import functools
import inspect
from collections.abc import Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import Tensor

from loopfuse._capture.tracing.world import World
from loopfuse._errors import StepsDiffer
from loopfuse._plan.effects import Built, Computed, Fixed, Outside, Part, Result, Template
from loopfuse._plan.places import Attribute, is_constant
from loopfuse._plan.scalars import Scalar


def _is_plain_object(value: Any) -> bool:
    kind = type(value)
    is_ours = kind.__module__.startswith("loopfuse")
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


def _build(kind: Any, keys: list[Any], parts: Sequence[Any]) -> Any:
    if issubclass(kind, dict):
        return kind(zip(keys, parts, strict=True))
    if issubclass(kind, list | tuple):
        return tuple.__new__(kind, parts) if hasattr(kind, "_make") else kind(parts)
    instance = kind.__new__(kind)
    for key, part in zip(keys, parts, strict=True):
        object.__setattr__(instance, key, part)
    return instance


def results_in(template: Template) -> list[int]:
    if isinstance(template, Built):
        return [index for part in template.parts for index in results_in(part)]
    if isinstance(template, Part):
        return [template.whole]
    return [template.tensor] if isinstance(template, Result) else []


class Templates:
    def __init__(self, world: World, grown: dict[int, Template]) -> None:
        self.world, self.grown = world, grown
        self.carried: set[int] = set()  # containers from outside that each step replaces
        self.has_rebuilt_carried = False
        self.parts: dict[int, Part] = {}
        self._known: dict[int, Template | None] = {}

    def _part(self, tensor: Tensor) -> Part | None:
        axes, index, whole = self.world.axes, self.world.recorder.index, tensor
        try:
            for dim in axes.leading_axes(tensor):
                whole = axes.put(whole, dim)
        except StepsDiffer:
            return None
        self.parts[index(tensor)] = Part(index(tensor), index(whole), axes.real_shape(tensor))
        return self.parts[index(tensor)]

    def of(self, value: Any) -> Template | None:
        """None if the value cannot be made again."""
        if isinstance(value, Tensor):
            index = self.world.recorder.index(value)
            if index not in self.grown and self.world.axes.has_sized_shape(value):
                return self.parts.get(index) or self._part(value)
            return self.grown.get(index) or Result(index)
        if isinstance(value, Scalar):
            return Computed(value)
        if is_constant(value):
            return Fixed(value)
        if id(value) in self.carried:
            self.has_rebuilt_carried = True
        elif self.world.is_outside(value):
            read = self.world.outside[id(value)]
            return None if read.is_picked else Outside(read.index)
        if id(value) not in self._known:
            self._known[id(value)] = None  # and so it stays, if the value contains itself
            if (places := places_of(self.world, value)) is not None:
                parts = [self.of(self.world.read(*place)) for place in places]
                build = functools.partial(_build, type(value), [key for _, key in places])
                known = [part for part in parts if part is not None]
                self._known[id(value)] = Built(build, known) if len(known) == len(parts) else None
        return self._known[id(value)]

    def shares_mutable_objects(self, values: list[Any]) -> bool:
        """Whether the next step could reach one new list or object by two paths."""
        seen: list[int] = []

        def visit(value: Any, template: Template | None) -> None:
            if isinstance(template, Built):
                seen.extend([] if isinstance(value, tuple) else [id(value)])
                for place, part in zip(
                    places_of(self.world, value) or [], template.parts, strict=True
                ):
                    visit(self.world.read(*place), part)

        for value in values:
            visit(value, self.of(value))
        return len(set(seen)) < len(seen)
