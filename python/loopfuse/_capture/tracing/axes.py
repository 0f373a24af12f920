"""Axes whose length changes from step to step: of `xs[:t]`, of a history, or of `h[active]`.

The step is recorded on tensors that have a witness for such a length; see _plan/extents.py. Its
Python code must never see one. So a size that it reads becomes a scalar with the real value, and a
scalar that it passes as a size becomes the witness again.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from loopfuse._capture.tracing.hints import Hints, RecordAgain
from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import StepsDiffer
from loopfuse._plan import sources
from loopfuse._plan.extents import Extent, factor_of, is_multiple, padded, with_size
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar, is_integer, is_late, value_of, varies

FIRST_WITNESS = 53  # the core tells `size - 1` from other numbers by a margin that needs this
MOST_AXES = 64  # a key-value cache takes two for each layer


class World(Protocol):
    """What axes need of the world that holds them."""

    recorder: Recorder
    hints: Hints
    late: list[Scalar]
    outside: dict[int, Any]

    def assume(self, item: Any, /) -> Any: ...
    def compute(self, function: Callable[..., Any], /, *operands: Any) -> Any: ...
    def fix(self, item: Any, /) -> Any: ...
    def is_outside(self, value: Any, /) -> bool: ...


@dataclass(eq=False)
class Axis:
    witness: int
    length: Any  # a scalar with the real value
    count: Tensor  # the same, in the recording
    whole: int = 0  # a size that holds it at every step, once one is needed
    mask: Tensor | None = None  # of a selection, over `whole` entries
    start: Any = None  # of a selection that is an interval


def differs(what: str) -> StepsDiffer:
    advice = "keep its shape fixed, and mask the entries that do not count"
    return StepsDiffer(f"{what} changes its size from step to step", advice)


def cycled(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Plausible values for a stand-in of another size."""
    return tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.size(dim))


def _prefix(self: Tensor, dim: int, size: int) -> Tensor:
    """Always contiguous, so that the views that were recorded of it hold at every size."""
    if size > self.size(dim):
        return cycled(self, dim, size)
    return self.narrow(dim, 0, size).contiguous()


def _unprefix(self: Tensor, dim: int, size: int) -> Tensor:
    return padded(self, dim, size) if size >= self.size(dim) else cycled(self, dim, size)


def _select(self: Tensor, dim: int, mask: Tensor, size: int) -> Tensor:
    chosen = self.index_select(dim, mask.nonzero()[:, 0].to(self.device))
    if chosen.size(dim) == size:
        return chosen
    return cycled(chosen if chosen.size(dim) else self, dim, size)


def _place(self: Tensor, dim: int, mask: Tensor, source: Tensor) -> Tensor:
    positions = mask.nonzero()[:, 0].to(self.device)
    return self.index_copy(dim, positions, _prefix(source, dim, len(positions)))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class Axes:
    def __init__(self, world: World) -> None:
        self.world, self.recorder = world, world.recorder
        self.all: dict[int, Axis] = {}  # by witness
        self.views: set[int] = set()  # copies that stand for views of the user's tensors
        self.shapes: dict[int, tuple[Any, ...]] = {}  # that stand for a `torch.Size`, by identity
        self.apart: set[Axis] = set()  # not to be taken for another of the same length

    def extents(self) -> list[Extent]:
        index = self.recorder.index
        return [Extent(a.witness, index(a.count), a.mask is not None) for a in self.all.values()]

    def as_view(self, copy: Tensor) -> Tensor:
        """In eager it is a view, so the step may neither edit it nor keep it."""
        self.recorder.freeze(copy)
        self.views.add(self.recorder.recording.root(self.recorder.index(copy)))
        return copy

    def is_sized(self, size: int) -> bool:
        return any(is_multiple(size, witness) for witness in self.all)

    def has_sized_shape(self, tensor: Tensor) -> bool:
        return any(map(self.is_sized, tensor.shape))

    def _add(self, length: Any, make_count: Any) -> Axis:
        if len(self.all) >= MOST_AXES or self.recorder.differentiates:
            raise differs("a tensor")
        shapes = (info.shape for info in self.recorder.recording.tensors)
        sizes = map(factor_of, itertools.chain(*shapes))
        taken = {*self.world.hints.integers, *sizes, *self.all} - {0}
        # Each grows by another amount, or the gap between two would pass for a fixed size.
        earlier = self.world.hints.witnesses
        growths = {new - old for old, new in zip(earlier, self.all, strict=False)}
        taken_growths = {old + growth for old in earlier[len(self.all) :][:1] for growth in growths}
        witness = next(
            number
            for number in itertools.count(FIRST_WITNESS)
            if _is_prime(number)
            and number not in taken_growths
            and all(other % number for other in taken)
        )
        self.recorder.has_witnesses = True
        self.all[witness] = Axis(witness, length, make_count(witness))
        return self.all[witness]

    def given(self, sample: Any, role: Role, source: sources.Source) -> Tensor:
        """An input that a launch works out."""
        with self.recorder.outside_the_step():
            sample = torch.as_tensor(sample)
        stand_in = self.recorder.add_input(sample)
        self.recorder.given[self.recorder.index(stand_in)] = role, source
        return stand_in

    def number(self, item: Any, sample: int = 0) -> Tensor:
        """An integer input. The recording computes with `sample`, which suits its witnesses."""
        if not isinstance(item, Scalar):
            item = Scalar(item, False, operator.pos, (item,))
        if is_late(item):
            raise differs("a slice that ends at a number from a tensor")
        role = Role.SEQUENCE if item.varies else Role.INVARIANT
        return self.given(sample, role, sources.Number(item, torch.int64))

    def given_positions(self, start: Any, count: int, last: int) -> Tensor:
        """For each step, `count` positions from `start` on, of which none is beyond `last`."""
        with self.recorder.outside_the_step():
            sample = torch.arange(count)
        return self.given(sample, Role.SEQUENCE, sources.Positions(start, count, last))

    def _is_same(self, first: Any, second: Any) -> bool:
        """Equal numbers are taken to stay equal, which a launch checks."""
        if first is second:
            return True
        if varies(first) != varies(second) or value_of(first) != value_of(second):
            return False
        return not is_late(first) and self.world.assume(
            self.world.compute(operator.eq, first, second)
        )

    def _candidates(self) -> Iterator[Axis]:
        return (axis for axis in self.all.values() if axis not in self.apart)

    def known(self, length: Any) -> Axis | None:
        exact = (axis for axis in self.all.values() if axis.length is length)
        equal = (axis for axis in self._candidates() if self._is_same(axis.length, length))
        return next(itertools.chain(exact, equal), None)

    def of_length(self, length: Scalar) -> Axis:
        """The axis of the leading entries of anything that is long enough."""
        if (axis := self.known(length)) is not None and axis.mask is None:
            return axis
        if not self.world.assume(self.world.compute(operator.gt, length, 0)):
            raise differs("a tensor that starts empty")
        return self._add(length, lambda witness: self.number(length, witness))

    def of_mask(self, mask: Tensor) -> Axis:
        """The axis of the entries that a 1-D mask picks."""
        if self.world.hints.is_exported:
            raise differs("a part of a tensor that a mask or a slice selects")
        with self.recorder:
            mask = mask.clone()
            count = mask.sum()
        with self.recorder.paused():
            length = Scalar(int(count), True, tensor=self.recorder.index(count))
        axis = self._add(length, lambda witness: count)
        axis.mask, axis.whole = mask, len(mask)
        return axis

    def of_interval(
        self, start: Any, stop: Any, like: Tensor, size: int, is_apart: bool = False
    ) -> Axis:
        """The axis of a slice, as a selection among `size` entries."""
        world = self.world
        length = (
            world.compute(operator.sub, stop, start) if value_of(start) or varies(start) else stop
        )
        for axis in () if is_apart else self._candidates():
            is_interval = axis.start is not None
            if (
                is_interval
                and self._is_same(axis.start, start)
                and self._is_same(axis.length, length)
            ):
                return axis
        if (
            is_late(start)
            or is_late(stop)
            or not world.assume(world.compute(operator.le, stop, size))
        ):
            raise differs("a slice")
        with self.recorder.outside_the_step():
            positions = torch.arange(size, device=like.device)
            sample = (positions >= value_of(start)) & (positions < value_of(stop))
        axis = self.of_mask(self.given(sample, Role.SEQUENCE, sources.Interval(start, stop, size)))
        axis.start, axis.length = start, length
        self.apart.update([axis] if is_apart else [])
        return axis

    def whole_of(self, axis: Axis) -> int:
        axis.whole = axis.whole or self.room_for(axis.length)
        return axis.whole

    def room_for(self, length: Scalar) -> int:
        """The witness of the largest value that a length has in a launch."""
        largest = sources.Largest(length)
        room = self._add(None, lambda witness: self.given(witness, Role.INVARIANT, largest))
        self.apart.add(room)
        return room.witness

    def take(self, whole: Tensor, dim: int, axis: Axis) -> Tensor:
        """The entries of `whole` that the axis stands for."""
        record = self.recorder.record_function
        if axis.mask is None:
            return record("loopfuse::prefix", _prefix, self=whole, dim=dim, size=axis.witness)
        with self.recorder:
            if whole.size(dim) < axis.whole:
                whole = padded(whole, dim, axis.whole)
            elif whole.size(dim) > axis.whole:
                whole = whole.narrow(dim, 0, axis.whole)
        arguments = {"self": whole, "dim": dim, "mask": axis.mask, "size": axis.witness}
        return record("loopfuse::select", _select, **arguments)

    def put(self, part: Tensor, dim: int, base: Tensor | None = None) -> Tensor:
        """The reverse of `take`. The other entries are those of `base`, or else zeros."""
        axis, record = self.axis_of(part, dim), self.recorder.record_function
        if axis.mask is None:
            size = self.whole_of(axis)
            return record("loopfuse::unprefix", _unprefix, self=part, dim=dim, size=size)
        if base is None:
            with self.recorder:
                shape = with_size(part.shape, dim, axis.whole)
                base = torch.zeros(shape, dtype=part.dtype, device=part.device)
        return record("loopfuse::place", _place, self=base, dim=dim, mask=axis.mask, source=part)

    def put_leading(self, part: Tensor, dim: int, base: Tensor) -> Tensor:
        """`base`, with `part` in the place of its first entries."""
        size, length = base.size(dim), self.axis_of(part, dim).length
        whole = self.recorder.record_function(
            "loopfuse::unprefix", _unprefix, self=part, dim=dim, size=size
        )
        is_part = torch.arange(size, device=base.device) < self.number(length)
        return torch.where(is_part.view(size, *[1] * (base.dim() - dim - 1)), whole, base)

    def axis_of(self, tensor: Tensor, dim: int) -> Axis:
        if tensor.size(dim) not in self.all:
            raise differs("an axis that joins several others")
        return self.all[tensor.size(dim)]

    def leading_axes(self, tensor: Tensor) -> dict[int, Axis]:
        """Its axes that change, by position. Each must be the leading part of a whole."""
        dims = [dim for dim, size in enumerate(tensor.shape) if self.is_sized(size)]
        axes = {dim: self.axis_of(tensor, dim) for dim in dims}
        if any(axis.mask is not None and axis.start != 0 for axis in axes.values()):
            raise differs("a tensor that a mask has selected")
        return axes

    def real_shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(map(self.real, tensor.shape))

    def use_selections(self) -> None:
        """Record slices as selections from now on, as suits a batch that shrinks."""
        if not self.world.hints.selects:
            self.world.hints.selects = True
            raise RecordAgain

    def as_shape(self, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
        """A `torch.Size` cannot hold scalars, so this tuple stands for one."""
        return self.shapes.setdefault(id(sizes), sizes) if sizes else torch.Size()

    def type_of(self, value: Any) -> type:
        return torch.Size if id(value) in self.shapes else type(value)

    def real(self, value: Any) -> Any:
        """A size or a shape, as the step's Python code may see it."""
        if isinstance(value, torch.Size) and any(map(self.is_sized, value)):
            return self.as_shape(tuple(map(self.real, value)))
        if type(value) is not int or not self.is_sized(value):
            return value
        axis = next(axis for witness, axis in self.all.items() if value % witness == 0)
        if axis.length.tensor is not None and axis.length not in self.world.late:
            self.world.late.append(axis.length)
        rest = value // axis.witness
        return (
            axis.length
            if rest == 1
            else self.world.compute(operator.mul, axis.length, self.real(rest))
        )

    def recorded(self, value: Any, may_be_new: bool) -> Any:
        """The reverse of `real`, for an argument of one of PyTorch's functions."""
        if type(value) in (list, tuple) and not self.world.is_outside(value):
            return type(value)(self.recorded(item, may_be_new) for item in value)
        if not varies(value) or not is_integer(value.value):
            return value
        if (axis := self.known(value)) is not None:
            return axis.witness
        if value.function in (operator.mul, operator.floordiv):
            left, right = (self.recorded(operand, False) for operand in value.operands)
            if not varies(left) and not varies(right):
                left, right = self.world.fix(left), self.world.fix(right)
                if value.function is operator.mul or left % right == 0:
                    return value.function(left, right)
        if may_be_new and not is_late(value) and not self.world.hints.selects:
            return self.of_length(value).witness
        return value

    def fit_noise(self, stand_in: Tensor) -> Tensor:
        """Make a draw of a changing shape the corner of an input that holds it at every step."""
        recorder = self.recorder
        if not self.has_sized_shape(stand_in):
            return stand_in
        draw = recorder.draws.pop(recorder.index(stand_in))
        axes = self.leading_axes(draw.sample)
        if not draw.sample.is_contiguous():
            raise differs("a tensor of random numbers")
        with recorder.outside_the_step():
            sample = draw.sample
            for dim, axis in axes.items():
                sample = cycled(sample, dim, self.whole_of(axis))
        whole = recorder.add_input(sample)
        shape = self.real_shape(draw.sample)
        room = tuple(
            axes[dim].whole if dim in axes and axes[dim].mask is not None else size
            for dim, size in enumerate(shape)
        )
        recorder.draws[recorder.index(whole)] = replace(
            draw, sample=sample, shape=shape, whole=room
        )
        for dim, axis in axes.items():
            whole = self.take(whole, dim, axis)
        return whole
