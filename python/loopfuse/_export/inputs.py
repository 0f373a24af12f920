"""Finds the tensors for a step's inputs, as `_run/inputs.py` does for a launch."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._errors import PicksObject, Refusal, StepsDiffer
from loopfuse._export.calls import Replay
from loopfuse._export.columns import Columns, constant
from loopfuse._export.counters import Counters, fixed_value
from loopfuse._export.tracer import surely
from loopfuse._plan import sources
from loopfuse._plan.extents import padded
from loopfuse._plan.plan import Plan
from loopfuse._plan.sources import Base, Elements, Source

_PICKS = PicksObject(
    "each step picks a different object by its index",
    "stack the objects' tensors before the loop, and index the stack",
)
_CHANGES_SIZE = StepsDiffer(
    "a tensor changes its size from step to step in a way that a scan cannot follow",
    "keep its shape fixed, and mask the entries that do not count",
)


class Inputs:
    def __init__(self, plan: Plan, values: list[Any], counters: Counters) -> None:
        self.plan, self.values, self.counters = plan, values, counters
        self.columns = Columns(counters)

    def of(self, source: Source) -> Tensor:
        """With time as its first axis, if it changes with the step and is no carry."""
        match source:
            case sources.Variable(read):
                return self.values[read]
            case sources.Tail(read, dim, length):
                return self.values[read].narrow(dim, -length, length)
            case sources.Constant(tensor):
                return tensor
            case sources.Number(scalar, dtype) if not scalar.varies:
                return constant(fixed_value(scalar), dtype)
            case sources.Number(scalar, dtype):
                column = self.columns.of(scalar)
                if column.is_floating_point() and not dtype.is_floating_point:
                    raise StepsDiffer("a number is an integer at some steps only", "convert it")
                return column.to(dtype)
            case Elements(lag=None):
                return self._elements(source)
            case Elements():
                return self._lagged(source)
            case sources.Largest():
                return constant(self.size(source))
            case sources.Padded(sources.Variable(read), dim, size):
                return padded(self.values[read], dim, self.size(size))
            case sources.Padded(sources.Joined(read, _, stacks), dim, size):
                joined = (torch.stack if stacks else torch.cat)(list(self.values[read]), dim)
                return padded(joined, dim, self.size(size))
        raise (_PICKS if isinstance(source, sources.Picked) else _CHANGES_SIZE).copy()

    def held_by_user(self, source: Source) -> list[Tensor]:
        """The tensors whose memory it is in eager."""
        holder = self.base(source.base) if isinstance(source, Elements) else self.of(source)
        return [leaf for leaf in pytree.tree_leaves(holder) if isinstance(leaf, Tensor)]

    def size(self, size: int | sources.Largest) -> Any:
        if isinstance(size, int):
            return size
        if (stride := self.counters.stride(size.scalar)) is None:
            raise _CHANGES_SIZE.copy()
        return self.counters.at(size.scalar, self.counters.steps - 1 if stride > 0 else 0)

    def base(self, base: Base) -> Any:
        if base.read is not None:
            return self.values[base.read]
        assert base.tensor is not None
        calls, given = self.plan.invariants[base.tensor]
        values = {index: self.of(source) for index, source in given.items()}
        return Replay(self.plan.recording, values).run(calls)[base.tensor]

    def covers(self, size: Any, position: Any, mask: Any) -> bool:
        """Whether the steps go through all positions, in order."""
        counters = self.counters
        if mask is not None or counters.stride(position) != 1:
            return False
        return surely(counters.at(position, 0) == 0) and surely(size == counters.steps)

    def positions(self, size: Any, position: Any, mask: Any) -> Tensor:
        """From the front. One that is out of range makes the exported program raise."""
        positions = self.columns.of(position)
        positions = torch.where(positions < 0, positions + size, positions)
        return positions if mask is None else positions * self.columns.of(mask).long()

    def _elements(self, source: Elements) -> Tensor:
        base, dim = self.base(source.base), source.base.dim
        if isinstance(base, dict):
            raise _PICKS.copy()
        if not isinstance(base, Tensor):
            base = torch.stack([pytree.tree_leaves(element)[source.leaf] for element in base])
        base = base.movedim(dim, 0) if dim else base
        if self.covers(base.size(0), source.position, source.mask):
            return base
        positions = self.positions(base.size(0), source.position, source.mask)
        return base.index_select(0, positions.to(base.device))

    def _lagged(self, source: Elements) -> Tensor:
        base = self.base(source.base)
        if isinstance(base, dict):
            raise _PICKS.copy()
        if self.counters.stride(source.position) is None:
            raise Refusal("the step reads back at uneven positions", "carry the value instead")
        position = self.counters.at(source.position, -(source.lag or 0))
        if isinstance(base, Tensor):
            return base.select(source.base.dim, position)
        leaf: Tensor = pytree.tree_leaves(base[position])[source.leaf]
        return leaf
