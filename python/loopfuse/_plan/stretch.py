"""Consecutive steps that one plan holds for, and what its numbers and positions are at each."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._plan import sources
from loopfuse._plan.plan import Invariants, Relation
from loopfuse._plan.recording import replay
from loopfuse._plan.scalars import Evaluation, Scalar
from loopfuse._plan.sources import Base, Source
from loopfuse._plan.symbolic import example_of
from loopfuse._plan.transforms import unwrapped

FIRST_HORIZON = 4096  # steps to look ahead at first, so that short runs of a long loop stay cheap


class Stretch:
    """It only ever gets shorter, as each part of the plan is checked against it."""

    def __init__(self, invariants: Invariants, values: list[Any], steps: int) -> None:
        """`values` are what the guard read."""
        self.values, self._invariants = values, invariants
        # No method of ours, or the two would form a cycle that keeps the tensors alive.
        self.scalars = Evaluation(steps, functools.partial(_leaf_value, invariants, values))
        self.obstacle: Refusal | None = None  # why it has no steps, if the user should know
        self.failed_branch: Any = None  # the `if` on a tensor that has ended it
        self.has_reported = False  # whether its steps' prints and logs have been made
        self.runs: list[int] = []  # the steps of each run of the kernel so far
        self._computed: dict[Any, Tensor] = {}

    @property
    def steps(self) -> int:
        return self.scalars.steps

    def refuse(self, reason: str, advice: str) -> None:
        self.obstacle = Refusal(reason, advice)
        self.scalars.end_at(0)

    def fixed(self, source: Source) -> Tensor:
        """The tensor of a source that is the same at every step."""
        if isinstance(source, sources.Variable):
            tensor: Tensor = self.values[source.read]
            return tensor.clone() if source.is_edited else tensor
        match source:
            case sources.Tail(read, dim, length):
                tensor = self.values[read]
                return tensor.narrow(dim, -length, length)
            case sources.Number(scalar, dtype):
                return torch.tensor(self.scalars.of(scalar), dtype=dtype, device="cpu")
        assert isinstance(source, sources.Constant)
        return source.tensor

    def invariant(self, tensor: Any) -> Tensor:
        """A tensor that the step computes from what does not change, computed once in PyTorch."""
        if tensor not in self._computed:
            calls, inputs = self._invariants[tensor]
            values = {index: self.fixed(source) for index, source in inputs.items()}
            self._computed[tensor] = replay(calls, values)[tensor]
        return self._computed[tensor]

    def picked(self, source: sources.Picked) -> list[Tensor]:
        return [values[source.read] for values in self.scalars.per_step(source.picks)]

    def base(self, base: Base) -> Any:
        return self.invariant(base.tensor) if base.read is None else self.values[base.read]

    def size(self, base: Base) -> int:
        items = self.base(base)
        return example_of(items.size(base.dim)) if isinstance(items, Tensor) else len(items)

    def positions(self, base: Base, position: Any, mask: Any) -> Sequence[int]:
        """Where each step indexes, from the front. The steps end where one falls outside."""
        size, positions = self.size(base), self.scalars.per_step(position)
        if isinstance(self.base(base), dict):
            return positions
        if mask is not None:
            pairs = zip(positions, self.scalars.per_step(mask), strict=False)
            positions = [at if is_taken else 0 for at, is_taken in pairs]
        if not positions:
            return positions
        ends = (positions[0], positions[-1]) if isinstance(positions, range) else positions
        if min(ends) < -size or max(ends) >= size:
            self.scalars.end_at(next(i for i, at in enumerate(positions) if not -size <= at < size))
            return self.positions(base, position, mask)
        if min(ends) >= 0:
            return positions
        if isinstance(positions, range) and max(ends) < 0:
            return range(positions.start + size, positions.stop + size, positions.step)
        return [at % size for at in positions]

    def lag(self, relation: Relation) -> int | None:
        """How many steps later an element is reached again: 0 for never, None if it varies."""
        later = self._taken_positions(relation.base, *relation.later)
        earlier = self._taken_positions(relation.base, *relation.earlier)
        if relation.later is relation.earlier:
            return 0 if isinstance(later, range) or len(set(later)) == len(later) else None
        has_masks = relation.later[1] is not None or relation.earlier[1] is not None
        if isinstance(self.base(relation.base), dict) and not has_masks:
            return _lag_of_keys(later, earlier)
        if isinstance(later, range) and isinstance(earlier, range) and later.step == earlier.step:
            steps, remainder = divmod(earlier.start - later.start, later.step)
            return steps if steps > 0 and remainder == 0 else 0
        return 0 if set(later).isdisjoint(earlier) else None

    def _taken_positions(self, base: Base, position: Any, mask: Any) -> Sequence[int]:
        positions, size = self.scalars.per_step(position), self.size(base)
        if isinstance(self.base(base), dict):
            return list(itertools.compress(positions, self.scalars.taken(mask)))
        if mask is None and isinstance(positions, range):
            shift = size if positions.start < 0 else 0
            return range(positions.start + shift, positions.stop + shift, positions.step)
        pairs = zip(positions, self.scalars.taken(mask), strict=False)
        return [at + size if at < 0 else at for at, is_taken in pairs if is_taken]


def _lag_of_keys(later: Sequence[Any], earlier: Sequence[Any]) -> int | None:
    steps = {key: step for step, key in enumerate(earlier)}
    lags = {step - steps[key] for step, key in enumerate(later) if key in steps}
    if not lags or len(steps) < len(earlier):
        return None if lags else 0
    if (lag := max(lags)) < 0:
        return 0
    return lag if lags == {lag} and lag > 0 and later[lag:] == earlier[:-lag] else None


def steps_in_turn(positions: Sequence[int], slots: int, is_ring: bool) -> int:
    """How many of the positions follow the one before. In a ring, the first follows the last."""
    if isinstance(positions, range) and positions.step == 1 and positions:
        return len(positions) if is_ring else min(len(positions), slots - positions[0] % slots)
    for step, position in enumerate(positions):
        expected = positions[0] % slots + step
        if position % slots != (expected % slots if is_ring else expected):
            return step
    return len(positions)


def _number_in(tensor: Tensor) -> Any:
    """Under vmap, PyTorch's own checks read the numbers of all members."""
    if (members := unwrapped(tensor)) is tensor:
        return tensor.item()
    with torch._C._DisableFuncTorch():
        first, *others = members.flatten().tolist()
    if any(other != first for other in others):
        raise Refusal("the step reads a number that differs under vmap", "keep it as a tensor")
    return first


def _leaf_value(invariants: Invariants, values: list[Any], leaf: Scalar) -> Any:
    if leaf.tensor is not None:
        return _number_in(Stretch(invariants, values, 1).invariant(leaf.tensor))
    return 0 if leaf.read is None else values[leaf.read]
