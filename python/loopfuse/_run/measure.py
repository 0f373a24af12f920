"""Finds how many of a loop's next steps are like the one that a plan was recorded from."""

from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._plan import sources
from loopfuse._plan.effects import Overwrite, OverwriteEach, Store
from loopfuse._plan.places import MISSING
from loopfuse._plan.plan import Plan
from loopfuse._plan.scalars import Scalar
from loopfuse._plan.sources import Source, signature
from loopfuse._plan.stretch import FIRST_HORIZON, Stretch
from loopfuse._plan.transforms import unwrapped
from loopfuse._run.edits import is_lent
from loopfuse._run.inputs import lagged_position
from loopfuse._run.known_numbers import KnownNumbers
from loopfuse._run.sized_inputs import limit_by_sized_source

HORIZON_GROWTH = 16  # so that all the shorter looks cost a fifteenth of the last


class Measurer:
    """For one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: KnownNumbers | None = None
        self._last_steps = 0

    def measure(self, values: list[Any], most_steps: int) -> Stretch:
        plan, known = self._plan, self._known
        if known is not None and known.hold_for(values, most_steps):
            stretch = Stretch(plan.invariants, values, most_steps)
            stretch.scalars.known.update(known.columns)
            _limit(plan, stretch, known.checked)
            return stretch
        stretch = measure(plan, values, most_steps)
        # Keeping them pays only if they come back, so a length must be seen twice in a row.
        is_new_length = known is None or known.steps != most_steps
        if stretch.steps == most_steps == self._last_steps and is_new_length:
            self._known = KnownNumbers(stretch.scalars, values)
        self._last_steps = most_steps
        return stretch


def measure(plan: Plan, values: list[Any], most_steps: int) -> Stretch:
    """`values` are what the plan's guard read."""
    horizon = min(most_steps, FIRST_HORIZON)
    while True:
        stretch = Stretch(plan.invariants, values, horizon)
        _limit(plan, stretch)
        if stretch.steps < horizon or horizon == most_steps:
            return stretch
        horizon = min(most_steps, horizon * HORIZON_GROWTH)


def _limit(plan: Plan, stretch: Stretch, checked: Container[Scalar] = ()) -> None:
    scalars = stretch.scalars
    for scalar, expected, _ in plan.conditions:
        if scalar not in checked:
            scalars.require(scalar, expected)
        if scalars.steps == 0:
            return
    for scalar in plan.scalars:
        if scalar not in checked:
            scalars.of(scalar)  # the steps end where it raises
    for source in plan.bounds:
        if scalars.steps > 0:
            _limit_by_source(source, stretch)
    if plan.edits:
        _limit_by_edits(plan, stretch)
    if plan.relations:
        _limit_by_lags(plan, stretch)


def _limit_by_lags(plan: Plan, stretch: Stretch) -> None:
    scalars = stretch.scalars
    lags = [(stretch.lag(each), each.lag) for each in plan.relations if scalars.steps > 0]
    changed = [now for now, recorded in lags if now != recorded]
    if None in changed:
        stretch.refuse(
            "the step reads and writes a buffer in a pattern that changes",
            "read the buffer a fixed number of steps behind where it is written",
        )
    elif changed:
        scalars.end_at(0)  # another lag needs another plan


def _limit_by_source(source: Source, stretch: Stretch) -> None:
    scalars = stretch.scalars
    match source:
        case sources.Number(scalar, dtype):
            values = scalars.of(scalar)
            if scalar.varies and not dtype.is_floating_point and not isinstance(values, range):
                floats = (step for step, value in enumerate(values) if isinstance(value, float))
                scalars.end_at(next(floats, len(values)))
        case sources.Elements(base, position, mask, like, leaf, lag=None):
            positions, items = stretch.positions(base, position, mask), stretch.base(base)
            if like is not None and leaf == 0:
                get = items.get if isinstance(items, dict) else items.__getitem__
                odd = (step for step, at in enumerate(positions) if signature(get(at)) != like)
                scalars.end_at(next(odd, len(positions)))
        case sources.Elements(base, like=like):
            at, items = lagged_position(source, stretch), stretch.base(base)
            if at is MISSING or (like is not None and signature(items[at]) != like):
                scalars.end_at(0)
        case _:
            limit_by_sized_source(source, stretch)


def _limit_by_edits(plan: Plan, stretch: Stretch) -> None:
    """Leave to PyTorch an edit that it would reject, or that another input would see."""
    edited, untracked = [], set()
    for effect in plan.edits:
        if isinstance(effect, Overwrite):
            edited.append(stretch.values[effect.read])
            if not effect.is_tracked and edited[-1].is_leaf:
                untracked.add(id(edited[-1]))
        elif isinstance(effect, OverwriteEach):
            picked = stretch.picked(effect.source)
            edited += picked
            untracked.update(map(id, picked))
        elif isinstance(effect, Store) and stretch.steps > 0:
            stretch.positions(effect.base, effect.position, effect.mask)
            edited.append(stretch.base(effect.base))
    edited = [tensor for tensor in edited if isinstance(tensor, Tensor)]
    if not edited or stretch.steps == 0:
        return
    lists = [stretch.values[read] for read in plan.indexed_lists]
    in_reach = [*pytree.tree_leaves(lists), *stretch.values, *plan.constants]
    for _, source in plan.inputs:
        if isinstance(source, sources.Picked):
            in_reach += stretch.picked(source)
    memories = Counter(_memory_of(value) for value in in_reach if isinstance(value, Tensor))
    for tensor in edited:
        may_have_alias = is_lent(tensor) and sum(map(is_lent, stretch.values)) > 1
        is_writable = _is_writable(tensor, is_tracked=id(tensor) not in untracked)
        if not is_writable or may_have_alias or memories[_memory_of(tensor)] > 1:
            stretch.refuse(
                "a tensor that the step edits in place shares its memory, or cannot be edited",
                "clone it before the loop, or write `x = x + y` for `x += y`",
            )


def _is_writable(tensor: Tensor, is_tracked: bool) -> bool:
    base = tensor if tensor._base is None else tensor._base
    is_trained_leaf = is_tracked and torch.is_grad_enabled() and base.is_leaf and base.requires_grad
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    overlaps = any(stride == 0 and size > 1 for stride, size in axes)
    is_sealed = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return not (is_trained_leaf or overlaps or is_sealed)


def _memory_of(tensor: Tensor) -> int:
    tensor = unwrapped(tensor)
    if not torch._C._has_storage(tensor):
        return id(tensor)
    storage = tensor.untyped_storage()
    return storage._cdata if storage.device.type == "meta" else storage.data_ptr()
