"""What the fused steps would have done to Python objects and to the user's tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._capture.scalars import Scalar
from loopfuse._capture.world import set_place
from loopfuse._launch.edits import is_lent
from loopfuse._launch.outputs import Block
from loopfuse._launch.sources import Base, take

if TYPE_CHECKING:
    from loopfuse._launch.launch import Launch

Action = Callable[[], object]


class Template:
    """How to make a value that the step left somewhere."""

    def last(self, launch: "Launch") -> Any:
        """Its value after the last step."""
        raise NotImplementedError

    def each(self, launch: "Launch") -> Sequence[Any]:
        """Its value after every step."""
        return [self.last(launch)] * launch.steps

    def is_tensors(self) -> bool:
        """Whether it is a tree of tensors and None."""
        return False

    def blocks(self, launch: "Launch", steps: list[int] | None) -> Any:
        """That tree with a Block for each tensor, over some steps or all."""
        return None


@dataclass(eq=False)
class Fixed(Template):
    value: Any

    def last(self, launch: "Launch") -> Any:
        return self.value

    def is_tensors(self) -> bool:
        return self.value is None


@dataclass(eq=False)
class Outside(Template):
    read: int

    def last(self, launch: "Launch") -> Any:
        return launch.values[self.read]


@dataclass(eq=False)
class Computed(Template):
    scalar: Scalar

    def last(self, launch: "Launch") -> Any:
        return launch.scalars.last(self.scalar)

    def each(self, launch: "Launch") -> Sequence[Any]:
        return launch.scalars.per_step(self.scalar)


@dataclass(eq=False)
class Result(Template):
    tensor: int

    def last(self, launch: "Launch") -> Any:
        return launch.outputs.finals[self.tensor]

    def is_tensors(self) -> bool:
        return True

    def blocks(self, launch: "Launch", steps: list[int] | None) -> Block:
        axes = launch.step.kernel.time_axes if steps is None else {}
        prefer = functools.partial(axes.__setitem__, self.tensor)
        return launch.outputs.block(self.tensor, steps, prefer, launch.plan.uses[self.tensor])

    def each(self, launch: "Launch") -> Sequence[Any]:
        return launch.outputs.elements(self.tensor, range(launch.steps))


@dataclass(eq=False)
class Built(Template):
    """A container or a plain object that the step made."""

    build: Callable[[Sequence[Any]], Any]
    parts: list[Template]

    def last(self, launch: "Launch") -> Any:
        return launch.once(self, lambda: self.build([part.last(launch) for part in self.parts]))

    def each(self, launch: "Launch") -> Sequence[Any]:
        columns = [part.each(launch) for part in self.parts]
        values = [self.build([column[step] for column in columns]) for step in range(launch.steps)]
        values[-1] = launch.once(self, lambda: values[-1])
        return values

    def is_tensors(self) -> bool:
        return all(part.is_tensors() for part in self.parts)

    def blocks(self, launch: "Launch", steps: list[int] | None) -> Any:
        return self.build([part.blocks(launch, steps) for part in self.parts])


class Effect:
    def limit(self, launch: "Launch") -> None:
        """End the launch's steps where this effect cannot be reproduced."""

    def prepare(self, launch: "Launch") -> Action:
        """Compute the effect without applying it, so that a failure leaves no trace."""
        raise NotImplementedError


@dataclass
class Assign(Effect):
    holder: int
    key: Any
    value: Template

    def prepare(self, launch: "Launch") -> Action:
        holder = launch.values[self.holder]
        target = launch.assigned if holder is launch.variables else holder
        return functools.partial(set_place, target, self.key, self.value.last(launch))


@dataclass(eq=False)
class Grown(Template):
    """`out = torch.cat([out, piece], dim)`."""

    read: int
    piece: int
    dim: int

    def last(self, launch: "Launch") -> Any:
        launch.step.kernel.time_axes[self.piece] = self.dim
        pieces = (
            launch.outputs.blocks[self.piece].movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        )
        return torch.cat([launch.values[self.read], pieces], self.dim)


def _require_writable(launch: "Launch", tensor: Tensor) -> None:
    """Leave to PyTorch an edit that it would reject, or that another input would see."""
    base = tensor if tensor._base is None else tensor._base
    is_leaf = torch.is_grad_enabled() and base.is_leaf and base.requires_grad
    overlaps = any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
    is_sealed = tensor.is_inference() and not torch.is_inference_mode_enabled()
    has_alias = is_lent(tensor) and sum(map(is_lent, launch.values)) > 1
    if is_leaf or overlaps or is_sealed or has_alias or launch.is_shared(tensor):
        launch.refuse(
            "a tensor that the step edits in place shares its memory, or cannot be edited",
            "clone it before the loop, or write `x = x + y` for `x += y`",
        )


@dataclass
class Overwrite(Effect):
    """A tensor that every step edits in place."""

    read: int
    tensor: int

    def limit(self, launch: "Launch") -> None:
        _require_writable(launch, launch.values[self.read])

    def prepare(self, launch: "Launch") -> Action:
        return functools.partial(launch.values[self.read].copy_, launch.outputs.finals[self.tensor])


def _taken_steps(launch: "Launch", mask: Any) -> list[int] | None:
    return (
        None
        if mask is None
        else [i for i, taken in enumerate(launch.scalars.per_step(mask)) if taken]
    )


@dataclass
class Store(Effect):
    """`out[t] = h`, for a tensor or a list."""

    base: Base
    position: Any
    mask: Any
    value: Template

    def limit(self, launch: "Launch") -> None:
        launch.positions(self.base, self.position, self.mask)
        if isinstance(base := self.base.get(launch), Tensor):
            _require_writable(launch, base)

    def prepare(self, launch: "Launch") -> Action:
        base, positions = (
            self.base.get(launch),
            launch.positions(self.base, self.position, self.mask),
        )
        steps = _taken_steps(launch, self.mask)
        if not isinstance(base, Tensor):
            values = self.value.each(launch)
            pairs = [
                (positions[i], values[i]) for i in (range(launch.steps) if steps is None else steps)
            ]
            return lambda: [base.__setitem__(*pair) for pair in pairs]
        assert isinstance(self.value, Result)
        block = launch.outputs.blocks[self.value.tensor]
        launch.step.kernel.time_axes[self.value.tensor] = self.base.dim
        if steps is None and isinstance(positions, range):
            if positions.step < 0:
                positions, block = positions[::-1], block.flip(0)
            return lambda: take(base, self.base.dim, positions).copy_(block)
        last_writer = {positions[i]: i for i in (range(launch.steps) if steps is None else steps)}
        places = torch.tensor([*last_writer], dtype=torch.int64, device=base.device)
        written = launch.outputs.part(self.value.tensor, [*last_writer.values()])
        return functools.partial(base.movedim(self.base.dim, 0).index_copy_, 0, places, written)


@dataclass
class Append(Effect):
    read: int
    values: list[tuple[Template, Any]]  # each with its mask
    in_front: bool
    copied_to: str  # the variable that gets a longer copy, if the list itself is to stay

    def prepare(self, launch: "Launch") -> Action:
        items, (first, mask), pending = launch.values[self.read], self.values[0], launch.pending
        if pending is not None and id(items) in launch.private_lists and len(self.values) == 1:
            steps = _taken_steps(launch, mask)
            if (
                steps != []
                and not self.in_front
                and not self.copied_to
                and (isinstance(first, Result) or pending.takes_trees)
                and first.is_tensors()
            ):
                return functools.partial(pending.append, items, first.blocks(launch, steps))
        columns = [
            zip(
                value.each(launch),
                launch.scalars.per_step(True if mask is None else mask),
                strict=True,
            )
            for value, mask in self.values
        ]
        added = [value for row in zip(*columns, strict=True) for value, taken in row if taken]
        if self.copied_to:
            longer = [*added[::-1], *items] if self.in_front else [*items, *added]
            return functools.partial(
                set_place, launch.assigned, self.copied_to, type(items)(longer)
            )
        if self.in_front:
            return functools.partial(items.__setitem__, slice(0, 0), added[::-1])
        return functools.partial(items.extend, added)
