"""Describes the values that a step made, so that a launch can make them again."""

import functools
from typing import Any

from torch import Size, Tensor

from loopfuse._capture.tracing.compounds import Form, form_of, places_of
from loopfuse._capture.tracing.world import World
from loopfuse._errors import StepsDiffer
from loopfuse._plan.effects import Built, Computed, Fixed, Grown, Outside, Part, Result, Template
from loopfuse._plan.places import is_constant
from loopfuse._plan.scalars import Scalar


def results_in(template: Template) -> list[int]:
    if isinstance(template, Built):
        return [index for part in template.parts for index in results_in(part)]
    if isinstance(template, Part):
        return [template.whole]
    return [template.tensor] if isinstance(template, Result) else []


def holds_growing_tensor(template: Template) -> bool:
    if isinstance(template, Built):
        return any(map(holds_growing_tensor, template.parts))
    return isinstance(template, Grown)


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
        if id(value) in self.world.axes.shapes:
            return Built(Size, [Computed(n) if isinstance(n, Scalar) else Fixed(n) for n in value])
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
                make = functools.partial(Form.build, form_of(value, places))
                known = [part for part in parts if part is not None]
                self._known[id(value)] = Built(make, known) if len(known) == len(parts) else None
        return self._known[id(value)]

    def describes(self, value: Any) -> bool:
        """Whether the step has made the object, and it outlasts the step."""
        return id(value) in self._known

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
