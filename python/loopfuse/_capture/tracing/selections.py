"""Indexing by a mask, and joining the parts of a batch again. See axes.py."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.axes import Axes, Axis, cycled, differs
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._plan.draws import Draw
from loopfuse._plan.recording import Ref, map_nested

_NEED_AN_ENTRY = {
    f"aten::{name}" for name in ("amax", "amin", "aminmax", "max", "min", "argmax", "argmin")
}


class Selections:
    def __init__(self, axes: Axes) -> None:
        self._axes, self._recorder = axes, axes.recorder
        self._by_mask: dict[Any, Axis] = {}

    def rewrite_of(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any] | None:
        """What to run under the recorder in the place of the call, if anything."""
        if self._axes.world.hints.fixes_sizes:
            return None
        if name in _NEED_AN_ENTRY:
            self._require_entries(arguments["self"], arguments.get("dim"))
        if name == "aten::cat":
            parts, dim = arguments["tensors"], arguments["dim"]
            axes = [self._axes.all.get(part.size(dim)) if part.dim() else None for part in parts]
            if sum(axis is not None for axis in axes) > 1:
                self._axes.use_selections()
            self._find_growing_batch(parts, axes, dim)
            if all(axis is not None and axis.start is not None for axis in axes):
                return functools.partial(self._join, parts, dim % parts[0].dim())
        if name == "aten::nonzero" and self._is_whole(arguments["self"]):
            return functools.partial(self._positions, arguments["self"])
        if name == "aten::masked_select" and all(map(self._is_whole, arguments.values())):
            return functools.partial(self._elements, arguments["self"], arguments["mask"])
        if name not in ("aten::index", "aten::index_put_", "aten::index_put"):
            return None
        *skipped, mask = arguments["indices"]
        is_mask = mask is not None and mask.dtype is torch.bool and mask.dim() > 0
        if not is_mask or any(index is not None for index in skipped):
            return None
        tensor, dim = arguments["self"], len(skipped)
        if tensor.shape[dim : dim + mask.dim()] != mask.shape or self._axes.has_sized_shape(mask):
            return None
        if name == "aten::index":
            return lambda: self._axes.take(_merged(tensor, dim, mask), dim, self._axis_of(mask))
        if arguments["accumulate"] or not self._axes.has_sized_shape(arguments["values"]):
            return None
        return functools.partial(self._put, tensor, dim, mask, arguments["values"], name)

    def draw_for(self, draw: Draw) -> Tensor | None:
        """If a mask decides how many numbers it takes, which only the kernel knows."""
        axes, sample, hints = self._axes, draw.sample, self._axes.world.hints
        dims = [dim for dim, size in enumerate(sample.shape) if axes.is_sized(size)]
        # With more axes, a selection may have another layout in eager, and be filled in that.
        if len(dims) != 1 or sample.dim() > 2 or not sample.is_contiguous():
            return None
        dim, axis = dims[0], axes.axis_of(sample, dims[0])
        if axis.mask is None or axis.start is not None:
            return None
        if not hints.hosts_draws:
            hints.hosts_draws = True
            raise RecordAgain
        with self._recorder.outside_the_step():
            draw = replace(draw, sample=cycled(sample, dim, axis.whole), selected=dim)
        return axes.take(self._recorder.draw_in_turn(draw, [axis.mask]), dim, axis)

    def _require_entries(self, tensor: Tensor, dims: Any) -> None:
        """PyTorch raises for the largest of none, where a kernel would give minus infinity."""
        dims = [dims] if type(dims) is int else dims or range(tensor.dim())
        sizes = [tensor.size(dim) for dim in dims] if tensor.dim() else []
        for witness, axis in self._axes.all.items():
            if axis.mask is not None and any(size % witness == 0 for size in sizes):
                with self._recorder, self._recorder.setting(checking=True):
                    has_entries = bool(axis.count > 0)
                if not has_entries:
                    raise IndexError("no entry is selected")

    def _find_growing_batch(self, parts: list[Tensor], axes: list[Axis | None], dim: int) -> None:
        """In `torch.cat([h, initial[len(h):alive]])`, the state's size must change as well."""
        world = self._axes.world
        read, following = world.outside.get(id(parts[0])), axes[-1]
        if read is not None and following is not None and following.start is not None:
            world.hints.shrinking[read.path] = dim % parts[0].dim(), following.whole
            raise RecordAgain

    def _is_whole(self, tensor: Tensor) -> bool:
        return tensor.dim() > 0 and not self._axes.has_sized_shape(tensor)

    def _positions(self, tensor: Tensor) -> Tensor:
        flat, shape = torch.arange(tensor.numel(), device=tensor.device), tensor.shape
        columns = [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
        axis = self._axis_of(tensor.bool())
        taken = [self._axes.take(column, 0, axis) for column in columns]
        # A kernel gives the other entries a 1, which is no position along an axis of one.
        return torch.stack([c * (size > 1) for c, size in zip(taken, shape, strict=True)], 1)

    def _elements(self, tensor: Tensor, mask: Tensor) -> Tensor:
        tensor, mask = torch.broadcast_tensors(tensor, mask)
        return self._axes.take(tensor.flatten(), 0, self._axis_of(mask))

    def _axis_of(self, mask: Tensor) -> Axis:
        if (key := self._formula(Ref(self._recorder.index(mask)))) not in self._by_mask:
            self._by_mask[key] = self._axes.of_mask(mask.flatten())
        return self._by_mask[key]

    def _formula(self, value: Any, depth: int = 3) -> str:
        """Equal for masks that are surely equal, such as those of `~done` in two places."""
        if not isinstance(value, Ref):
            return repr(value)
        recording = self._recorder.recording
        calls = recording.calls
        made = next((i for i, call in enumerate(calls) if call.results == [value.index]), None)
        if edits := len(recording.edits_of(recording.root(value.index))):
            return f"{value} after {edits} edits"
        if made is None or depth == 0:
            return repr(value)
        operands = set(map(recording.root, calls[made].operands()))
        if any(c.target is not None and recording.root(c.target) in operands for c in calls[made:]):
            return repr(value)
        describe = functools.partial(self._formula, depth=depth - 1)
        return f"{calls[made].name}{map_nested(describe, [*calls[made].arguments.values()])}"

    def _put(self, tensor: Tensor, dim: int, mask: Tensor, values: Tensor, name: str) -> Tensor:
        whole = _merged(tensor, dim, mask)
        part = self._axes.take(whole, dim, self._axis_of(mask))
        result = self._axes.put(values.expand(part.shape), dim, whole).reshape(tensor.shape)
        return tensor.copy_(result) if name.endswith("_") else result

    def _join(self, parts: list[Tensor], dim: int) -> Tensor:
        """`torch.cat([new, h[alive:]])`: intervals that follow one another from the start."""
        axes, world = self._axes, self._axes.world
        end: Any = 0
        whole = None
        for part in parts:
            axis = axes.axis_of(part, dim)
            follows = world.assume(world.compute(operator.eq, axis.start, end))
            if (
                not follows
                or part.dtype != parts[0].dtype
                or axis.whole != axes.axis_of(parts[0], dim).whole
            ):
                raise differs("a part of a `cat`")
            whole = axes.put(part, dim, whole)
            end = world.compute(operator.add, end, axis.length)
        assert whole is not None
        if world.assume(world.compute(operator.eq, end, whole.size(dim))):
            return whole
        return axes.take(whole, dim, axes.of_interval(0, end, whole, whole.size(dim)))


def _merged(tensor: Tensor, dim: int, mask: Tensor) -> Tensor:
    return tensor.flatten(dim, dim + mask.dim() - 1)
