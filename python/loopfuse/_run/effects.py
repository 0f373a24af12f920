"""Works out what a launch's steps would have done to Python objects and to the user's tensors."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.effects import (
    Append,
    Assign,
    Built,
    Computed,
    Effect,
    Fixed,
    Grown,
    Insert,
    Outside,
    Overwrite,
    OverwriteEach,
    Part,
    Result,
    Store,
    Template,
)
from loopfuse._plan.extents import leading
from loopfuse._plan.places import set_place
from loopfuse._plan.plan import Plan
from loopfuse._plan.sources import Base
from loopfuse._plan.stretch import Stretch
from loopfuse._run.inputs import take
from loopfuse._run.outputs import Outputs
from loopfuse._run.pending import Pending
from loopfuse._run.placement import index_on

Action = Callable[[], object]


@dataclass
class LoopFrame:
    """The function that holds a loop, as a launch may change it."""

    variables: dict[str, Any]
    pending: Pending | None = None
    private_lists: Container[int] = ()  # that only one variable holds, by identity
    assigned: dict[str, Any] = field(default_factory=dict)  # new values of the variables


def plain_value(template: Fixed | Outside | Computed, stretch: Stretch) -> Any:
    """After the last step."""
    if isinstance(template, Computed):
        return stretch.scalars.last(template.scalar)
    return template.value if isinstance(template, Fixed) else stretch.values[template.read]


def _extend(items: Any, added: list[Any], longest: int | None) -> None:
    (list if isinstance(items, list) else deque).extend(items, added)
    excess = 0 if longest is None else max(len(items) - longest, 0)
    if isinstance(items, list):
        del items[:excess]
    else:
        for _ in range(excess):
            items.popleft()


def _is_tree_of_tensors(template: Template) -> bool:
    if isinstance(template, Built):
        return all(map(_is_tree_of_tensors, template.parts))
    return isinstance(template, Result) or (isinstance(template, Fixed) and template.value is None)


@dataclass
class Effects:
    plan: Plan
    stretch: Stretch
    outputs: Outputs
    frame: LoopFrame
    time_axes: dict[int, int]  # where the next launch should put time, in each output
    _built: dict[tuple[Any, int], Any] = field(default_factory=dict)  # by builder and step

    def prepare(self, effect: Effect) -> Action:
        """Compute the effect without applying it, so that a failure leaves no trace."""
        values = self.stretch.values
        match effect:
            case Assign(holder, key, value):
                is_variable = values[holder] is self.frame.variables
                target = self.frame.assigned if is_variable else values[holder]
                return functools.partial(set_place, target, key, self._last(value))
            case Overwrite(tensor=tensor) | Store(Base(tensor=int()), value=Result(tensor)) if (
                not self._is_edited(tensor)
            ):
                return lambda: None  # even a copy of equal values would spoil what autograd saved
            case Overwrite():
                return self._overwrite(effect)
            case OverwriteEach(source, tensor, is_statistic):
                targets = [
                    t.data if is_statistic else t.detach() for t in self.stretch.picked(source)
                ]
                finals = self.outputs.blocks[tensor].detach().unbind()
                return functools.partial(torch._foreach_copy_, targets, finals)
            case Store():
                return self._store(effect)
            case Append():
                return self._append_block(effect) or self._append_each(effect)
            case Insert(read, keys, each):
                columns = [*map(self.stretch.scalars.per_step, keys)]
                pairs = [(columns[at][step], value) for step, at, value in self._in_order(each)]
                return functools.partial(values[read].update, pairs)

    def _is_edited(self, tensor: int) -> bool:
        masks = self.plan.edit_masks.get(self.plan.recording.root(tensor), [None])
        return any(mask is None or any(self.stretch.scalars.taken(mask)) for mask in masks)

    def _overwrite(self, overwrite: Overwrite) -> Action:
        target, final = self.stretch.values[overwrite.read], self.outputs.finals[overwrite.tensor]
        if overwrite.is_statistic:
            target = target.data
        if target.is_leaf and not overwrite.is_tracked:  # which then stays a leaf
            target, final = target.detach(), final.detach()
        return functools.partial(target.copy_, final)

    def _last(self, template: Template) -> Any:
        """The value after the last step."""
        match template:
            case Result(tensor):
                return self.outputs.finals[tensor]
            case Built(build, parts):
                last = build([self._last(part) for part in parts])
                return self._built.setdefault((build, self.stretch.steps - 1), last)
            case Part(_, whole, shape):
                corner = leading(map(self.stretch.scalars.last, shape))
                return self.outputs.finals[whole][corner].clone()
            case Grown(read, piece, dim):
                self.time_axes[piece] = dim
                pieces = self.outputs.blocks[piece].movedim(0, dim).flatten(dim, dim + 1)
                return torch.cat([self.stretch.values[read], pieces], dim)
            case _:
                return plain_value(template, self.stretch)

    def _each(self, template: Template, steps: Sequence[int]) -> Sequence[Any]:
        """The value after each of these steps."""
        match template:
            case Computed(scalar):
                return [*map(self.stretch.scalars.per_step(scalar).__getitem__, steps)]
            case Result(tensor):
                return self.outputs.elements(tensor, steps)
            case Part(tensor, whole, shape):
                sizes = zip(*map(self.stretch.scalars.per_step, shape), strict=True)
                return [*map(self.outputs.corners(tensor, whole, [*sizes]).__getitem__, steps)]
            case Built(build, parts):
                columns = [self._each(part, steps) for part in parts]
                return [
                    self._built.setdefault((build, step), build(row))
                    for step, *row in zip(steps, *columns, strict=True)
                ]
            case _:
                return [self._last(template)] * len(steps)

    def _blocks(self, template: Template, steps: list[int] | None) -> Any:
        """A tree of tensors with a Block for each, over some steps or all."""
        if isinstance(template, Built):
            return template.build([self._blocks(part, steps) for part in template.parts])
        if not isinstance(template, Result):
            return None
        axes = self.time_axes if steps is None else {}
        prefer = functools.partial(axes.__setitem__, template.tensor)
        return self.outputs.block(template.tensor, steps, prefer, self.plan.uses[template.tensor])

    def _taken_steps(self, mask: Any) -> list[int] | None:
        """None stands for all."""
        if mask is None:
            return None
        return self.stretch.scalars.steps_taken(mask)

    def _store(self, store: Store) -> Action:
        base, dim = self.stretch.base(store.base), store.base.dim
        positions = self.stretch.positions(store.base, store.position, store.mask)
        taken = self._taken_steps(store.mask)
        steps = range(self.stretch.steps) if taken is None else taken
        if not isinstance(base, Tensor):
            pairs = zip(steps, self._each(store.value, steps), strict=True)
            return lambda: [base.__setitem__(positions[step], value) for step, value in pairs]
        assert isinstance(store.value, Result)
        tensor = store.value.tensor
        block, self.time_axes[tensor] = self.outputs.blocks[tensor], dim
        if taken is None and isinstance(positions, range):
            if positions.step < 0:
                positions, block = positions[::-1], block.flip(0)
            return lambda: take(base, dim, positions).copy_(block)
        last_writer = {positions[step]: step for step in steps}
        places = index_on(base.device, [*last_writer])
        written = self.outputs.part(tensor, [*last_writer.values()])
        return functools.partial(base.movedim(dim, 0).index_put_, (places,), written)

    def _append_block(self, append: Append) -> Action | None:
        """Where nobody can see the list, its new elements stay one tensor."""
        items, pending = self.stretch.values[append.read], self.frame.pending
        is_plain_append = not (append.in_front or append.copied_to) and append.longest is None
        is_private = id(items) in self.frame.private_lists and type(items) is list
        if pending is None or not (is_private and is_plain_append and len(append.values) == 1):
            return None
        ((template, mask),) = append.values
        is_tree = pending.takes_trees and _is_tree_of_tensors(template)
        steps = self._taken_steps(mask)
        if steps == [] or not (is_tree or isinstance(template, Result)):
            return None
        if not is_tree and steps is not None and 2 * len(steps) < self.stretch.steps:
            return None  # a block would keep all the steps alive, for the sake of a few
        return functools.partial(pending.append, items, self._blocks(template, steps))

    def _in_order(self, each: Sequence[tuple[Template, Any]]) -> list[tuple[int, int, Any]]:
        """The values that the steps make, each after its step and its position in `each`."""
        rows: list[tuple[int, int, Any]] = []
        for position, (template, mask) in enumerate(each):
            taken = self._taken_steps(mask)
            steps = range(self.stretch.steps) if taken is None else taken
            rows += zip(steps, itertools.repeat(position), self._each(template, steps))
        return sorted(rows, key=operator.itemgetter(0, 1))

    def _append_each(self, append: Append) -> Action:
        items = self.stretch.values[append.read]
        added = [value for _, _, value in self._in_order(append.values)]
        if append.copied_to:
            longer = type(items)([*added[::-1], *items] if append.in_front else [*items, *added])
            return functools.partial(set_place, self.frame.assigned, append.copied_to, longer)
        if append.in_front and isinstance(items, deque):
            return functools.partial(items.extendleft, added)
        if append.in_front:
            return functools.partial(items.__setitem__, slice(0, 0), added[::-1])
        return functools.partial(_extend, items, added, self.stretch.scalars.last(append.longest))
