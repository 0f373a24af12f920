"""Where a launch finds each input of the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.scalars import Scalar

if TYPE_CHECKING:
    from loopfuse._launch.launch import Launch


@dataclass
class Originals:
    """The user's own tensors that an input of the step stands for."""

    at: Callable[[int], Tensor]  # takes a step
    held: list[Tensor]  # whose memory they are
    are_views: bool = False  # that `at` makes


class Source:
    is_users = False  # whether the user holds its tensors, and so it has originals

    def limit(self, launch: "Launch") -> None:
        """End the launch's steps where this source runs out."""

    def fetch(self, launch: "Launch") -> Tensor:
        raise NotImplementedError

    def originals(self, launch: "Launch") -> Originals:
        tensor = self.fetch(launch)
        return Originals(lambda step: tensor, [tensor])


@dataclass
class Variable(Source):
    """A tensor that the guard read."""

    is_users = True
    read: int
    is_edited: bool = False  # then the kernel gets a copy, since the original is overwritten

    def fetch(self, launch: "Launch") -> Tensor:
        tensor: Tensor = launch.values[self.read]
        return tensor.clone() if self.is_edited else tensor


@dataclass
class Constant(Source):
    is_users = True
    tensor: Tensor

    def fetch(self, launch: "Launch") -> Tensor:
        return self.tensor


@dataclass
class Number(Source):
    scalar: Scalar
    dtype: torch.dtype

    def limit(self, launch: "Launch") -> None:
        values = launch.scalars.of(self.scalar)
        if (
            self.scalar.varies
            and not self.dtype.is_floating_point
            and not isinstance(values, range)
        ):
            floats = (i for i, value in enumerate(values) if isinstance(value, float))
            launch.scalars.end_at(next(floats, len(values)))

    def fetch(self, launch: "Launch") -> Tensor:
        if not self.scalar.varies:
            return torch.tensor(launch.scalars.of(self.scalar), dtype=self.dtype)
        values = launch.scalars.per_step(self.scalar)
        if isinstance(values, range):
            return torch.arange(values.start, values.stop, values.step).to(self.dtype)
        return torch.tensor(values, dtype=self.dtype)


@dataclass
class Noise(Source):
    tensor: int

    def fetch(self, launch: "Launch") -> Tensor:
        return launch.noise[self.tensor]


@dataclass(eq=False)
class Base:
    """A tensor or list that is indexed by the step: read by the guard, or computed from such."""

    read: int | None
    tensor: int | None
    dim: int

    def get(self, launch: "Launch") -> Any:
        return launch.invariant(self.tensor) if self.read is None else launch.values[self.read]

    def size(self, launch: "Launch") -> int:
        base = self.get(launch)
        return base.size(self.dim) if isinstance(base, Tensor) else len(base)


def take(base: Tensor, dim: int, positions: Sequence[int]) -> Tensor:
    """The entries at `positions`, with time first: a view if they ascend evenly."""
    if dim != 0:
        base = base.movedim(dim, 0)
    if not isinstance(positions, range):
        return base.index_select(0, torch.tensor(positions, device=base.device))
    if positions.step < 0:
        return take(base, 0, positions[::-1]).flip(0)
    return (
        base
        if len(positions) == base.size(0)
        else base[positions.start : positions.stop : positions.step]
    )


@dataclass
class Elements(Source):
    """One entry of a base per step, or only the entry `lag` steps before the first."""

    is_users = True
    base: Base
    position: Any
    mask: Any
    like: tuple[Any, ...] | None = None  # of list elements: their structure, shapes and dtypes
    leaf: int = 0
    lag: int | None = None
    is_edited: bool = False

    def limit(self, launch: "Launch") -> None:
        if self.lag is not None:
            position, items = self._lagged(launch), self.base.get(launch)
            fits = 0 <= position < self.base.size(launch)
            if not fits or (self.like is not None and signature(items[position]) != self.like):
                launch.scalars.end_at(0)
            return
        positions = launch.positions(self.base, self.position, self.mask)
        if self.like is not None and self.leaf == 0:
            items = self.base.get(launch)
            odd = (step for step, at in enumerate(positions) if signature(items[at]) != self.like)
            launch.scalars.end_at(next(odd, len(positions)))

    def _lagged(self, launch: "Launch") -> int:
        positions = launch.scalars.of(self.position)
        if not isinstance(positions, range):
            return -1
        first = positions.start + (self.base.size(launch) if positions.start < 0 else 0)
        return first - (self.lag or 0) * positions.step

    def _leaf(self, element: Any) -> Tensor:
        leaf: Tensor = (
            element if isinstance(element, Tensor) else pytree.tree_leaves(element)[self.leaf]
        )
        return leaf

    def fetch(self, launch: "Launch") -> Tensor:
        base = self.base.get(launch)
        if self.lag is not None:
            position = self._lagged(launch)
            if isinstance(base, Tensor):
                return base.select(self.base.dim, position).clone()
            return self._leaf(base[position])
        positions = launch.positions(self.base, self.position, self.mask)
        if not isinstance(base, Tensor):
            return torch.stack([self._leaf(base[position]) for position in positions])
        elements = take(base, self.base.dim, positions)
        return elements.clone() if self.is_edited else elements

    def originals(self, launch: "Launch") -> Originals:
        base, dim = self.base.get(launch), self.base.dim
        if self.lag is None:
            positions = launch.positions(self.base, self.position, self.mask)
        else:
            positions = [self._lagged(launch)]
        if isinstance(base, Tensor):
            return Originals(lambda step: base.select(dim, positions[step]), [base], are_views=True)
        leaves = [self._leaf(base[position]) for position in positions]
        return Originals(leaves.__getitem__, leaves)

    @property
    def is_stacked(self) -> bool:
        """Whether it is fetched by stacking a list's elements."""
        return self.lag is None and self.like is not None


def signature(element: Any) -> tuple[Any, ...]:
    if type(element) is Tensor:
        return element.shape, element.dtype, element.device, element.layout
    leaves, structure = pytree.tree_flatten(element)
    return structure, *(signature(leaf) if type(leaf) is Tensor else None for leaf in leaves)
