"""Finds the inputs for histories, and for axes whose length changes from step to step."""

from typing import Any

import torch
from torch import Tensor

from loopfuse._plan import sources
from loopfuse._plan.extents import padded
from loopfuse._plan.sources import Source, signature
from loopfuse._plan.stretch import Stretch, steps_in_turn
from loopfuse._plan.symbolic import PLAIN_TENSORS
from loopfuse._run.placement import sent

SIZED_SOURCES = (
    sources.Largest,
    sources.Interval,
    sources.Positions,
    sources.Padded,
    sources.UnequalElements,
)


def column_of(item: Any, stretch: Stretch) -> Tensor:
    """An integer for each step, as a matrix with one column."""
    return torch.tensor(stretch.scalars.per_step(item), device="cpu")[:, None]


def _require_alike(items: Any, like: Any, stretch: Stretch) -> None:
    if any(type(item) not in PLAIN_TENSORS or signature(item) != like for item in items):
        stretch.refuse(
            "the step reads far back in a list whose elements differ in shape or dtype",
            "start the list with tensors of the shape and dtype that the step adds",
        )


def limit_by_sized_source(source: Source, stretch: Stretch) -> None:
    match source:
        case sources.Padded(sources.Joined(read, like, _)):
            _require_alike(stretch.values[read], like, stretch)
        case sources.Padded(sources.Written(base, position, is_ring, like)):
            _require_alike([] if like is None else stretch.base(base), like, stretch)
            slots = stretch.scalars.per_step(position)
            stretch.scalars.end_at(steps_in_turn(slots, stretch.size(base), is_ring))
        case sources.UnequalElements(base, position):
            stretch.positions(base, position, None)


def _entries(source: sources.Padded, stretch: Stretch) -> Tensor:
    match source.entries:
        case sources.Joined(read, _, stacks):
            return (torch.stack if stacks else torch.cat)(list(stretch.values[read]), source.dim)
        case sources.Written(base, position, is_ring, like):
            buffer: Tensor = stretch.base(base) if like is None else torch.stack(stretch.base(base))
            first = stretch.scalars.of(position)[0]
            return buffer.roll(-first, base.dim) if is_ring else buffer.narrow(base.dim, 0, first)
        case variable:
            return stretch.fixed(variable)


def _size(size: int | sources.Largest, stretch: Stretch) -> int:
    return size if isinstance(size, int) else max(stretch.scalars.per_step(size.scalar))


def _unequal_elements(source: sources.UnequalElements, stretch: Stretch) -> Tensor:
    items, dim = stretch.base(source.base), source.dim
    elements = [items[at] for at in stretch.positions(source.base, source.position, None)]
    sizes = torch.tensor([element.size(dim) for element in elements], device="cpu")[:, None]
    # Each step also gets some rows of those after it, which its mask leaves out.
    index = (sizes.cumsum(0) - sizes + torch.arange(source.size, device="cpu")).flatten()
    packed = torch.cat(elements, dim)
    rows = packed.index_select(dim, sent(index.clamp(max=packed.size(dim) - 1), packed.device))
    return rows.unflatten(dim, (len(elements), source.size)).movedim(dim, 0)


def fetch_sized(source: Source, stretch: Stretch) -> Tensor:
    match source:
        case sources.Largest():
            return torch.tensor(_size(source, stretch), device="cpu")
        case sources.Interval(start, stop, size):
            positions = torch.arange(size, device="cpu")
            return (positions >= column_of(start, stretch)) & (positions < column_of(stop, stretch))
        case sources.Positions(start, count, last):
            return (column_of(start, stretch) + torch.arange(count, device="cpu")).clamp(max=last)
        case sources.Padded(_, dim, size):
            return padded(_entries(source, stretch), dim, _size(size, stretch))
    assert isinstance(source, sources.UnequalElements)
    return _unequal_elements(source, stretch)
