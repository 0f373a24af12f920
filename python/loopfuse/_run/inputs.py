"""Finds the tensors for a step's inputs, over a stretch of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._plan import sources
from loopfuse._plan.places import MISSING
from loopfuse._plan.plan import Plan
from loopfuse._plan.recording import CPU
from loopfuse._plan.scalars import is_array
from loopfuse._plan.sources import Elements, Source
from loopfuse._plan.stretch import Stretch
from loopfuse._run.placement import rows_at
from loopfuse._run.reach import Reach, stack_steps
from loopfuse._run.sized_inputs import SIZED_SOURCES, fetch_sized


@dataclass
class Originals:
    """The user's own tensors that an input of the step stands for."""

    at: Callable[[int], Tensor]  # takes a step
    held: list[Tensor]  # whose memory they are
    are_views: bool = False  # that `at` makes


def take(base: Tensor, dim: int, positions: Sequence[int]) -> Tensor:
    """The entries at `positions`, with time first: a view if they ascend evenly."""
    if dim != 0:
        base = base.movedim(dim, 0)
    if not isinstance(positions, range):
        return rows_at(base, positions)
    if positions.step < 0:
        return take(base, 0, positions[::-1]).flip(0)
    return (
        base
        if len(positions) == base.size(0)
        else base[positions.start : positions.stop : positions.step]
    )


def lagged_position(source: Elements, stretch: Stretch) -> Any:
    """MISSING if there is no such entry, or the positions are not evenly spaced."""
    positions, lag = stretch.scalars.of(source.position), source.lag or 0
    if isinstance(items := stretch.base(source.base), dict):
        return positions[-lag] if -lag < len(positions) and positions[-lag] in items else MISSING
    if not isinstance(positions, range):
        return MISSING
    size = stretch.size(source.base)
    position = positions.start + (size if positions.start < 0 else 0) - lag * positions.step
    return position if 0 <= position < size else MISSING


def _positions(source: Elements, stretch: Stretch) -> Sequence[int]:
    if source.lag is None:
        return stretch.positions(source.base, source.position, source.mask)
    return [lagged_position(source, stretch)]


def _list_leaves(source: Elements, items: Any, positions: Sequence[int]) -> list[Tensor]:
    elements = (items[position] for position in positions)
    return [e if isinstance(e, Tensor) else pytree.tree_leaves(e)[source.leaf] for e in elements]


def _fetch_elements(source: Elements, tensor: int, stretch: Stretch, reach: Reach) -> Tensor:
    base, positions = stretch.base(source.base), _positions(source, stretch)
    if isinstance(base, Tensor):
        if source.lag is not None:
            return base.select(source.base.dim, positions[0]).clone()
        elements = take(base, source.base.dim, positions)
        return elements.clone() if source.is_edited else elements
    leaves = _list_leaves(source, base, positions)
    return stack_steps(reach, tensor, leaves) if source.lag is None else leaves[0]


def _fetch_numbers(source: sources.Number, stretch: Stretch) -> Tensor:
    values = stretch.scalars.per_step(source.scalar)
    if isinstance(values, range):
        return torch.arange(values.start, values.stop, values.step, device=CPU).to(source.dtype)
    if is_array(values[0]):
        return torch.stack([torch.tensor(a, dtype=source.dtype, device=CPU) for a in values])
    return torch.tensor(values, dtype=source.dtype, device=CPU)


def fetch_inputs(
    plan: Plan, stretch: Stretch, noise: dict[int, Tensor], reach: Reach
) -> list[Tensor]:
    tensors = []
    for item, source in plan.inputs:
        if isinstance(source, sources.Variable):  # by far the most
            tensors.append(stretch.fixed(source))
        elif isinstance(source, Elements):
            tensors.append(_fetch_elements(source, item.tensor, stretch, reach))
        elif isinstance(source, sources.Picked):
            tensors.append(stack_steps(reach, item.tensor, stretch.picked(source)))
        elif isinstance(source, SIZED_SOURCES):
            tensors.append(fetch_sized(source, stretch))
        elif isinstance(source, sources.Noise):
            tensors.append(noise[source.tensor])
        elif isinstance(source, sources.Number) and source.scalar.varies:
            tensors.append(_fetch_numbers(source, stretch))
        else:
            tensors.append(stretch.fixed(source))
    for independence in plan.independences:
        pairs = zip(plan.inputs, tensors, strict=True)
        independence.check(stretch.values, {item.tensor: tensor for (item, _), tensor in pairs})
    return tensors


def originals_of(source: Source, stretch: Stretch) -> Originals:
    if isinstance(source, sources.Picked):
        picked = stretch.picked(source)
        return Originals(picked.__getitem__, picked)
    if not isinstance(source, Elements):
        tensor = stretch.fixed(source)
        return Originals(lambda step: tensor, [tensor])
    base, dim, positions = stretch.base(source.base), source.base.dim, _positions(source, stretch)
    if isinstance(base, Tensor):
        return Originals(lambda step: base.select(dim, positions[step]), [base], are_views=True)
    leaves = _list_leaves(source, base, positions)
    return Originals(leaves.__getitem__, leaves)
