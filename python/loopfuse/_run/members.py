"""The levels of `vmap` around a launch. Autograd sees its tensors only below them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

# Where a tensor has its members, for each level from the innermost out. Empty outside `vmap`.
Axes = tuple[int | None, ...]


def behind_steps(axes: Axes) -> Axes:
    """Those of a stack of such tensors."""
    return tuple(None if axis is None else axis + 1 for axis in axes)


def has_only_maps() -> bool:
    """Whether no other transform of torch.func is active."""
    levels = _functorch.get_interpreter_stack() or ()
    return all(level.key() == _functorch.TransformType.Vmap for level in levels)


class Members:
    """Those of the levels that are active when it is made, which must all be maps."""

    def __init__(self) -> None:
        levels = (_functorch.get_interpreter_stack() or [])[::-1]
        self.numbers = [level.level() for level in levels]
        self._counts = [_functorch.CVmapInterpreterPtr(level).batchSize() for level in levels]

    def unwrap(self, tensor: Tensor, has_steps: bool = False) -> tuple[Tensor, Axes]:
        """With `has_steps`, the steps stay the first axis."""
        axes = []
        for number in self.numbers:
            tensor, axis = _functorch._unwrap_batched(tensor, number)
            if has_steps and axis == 0:
                tensor, axis = tensor.movedim(0, 1), 1
            axes.append(axis)
        return tensor, tuple(axes)

    def wrap(self, tensor: Tensor, axes: Axes) -> Tensor:
        for number, axis in zip(self.numbers[::-1], axes[::-1], strict=True):
            tensor = tensor if axis is None else _functorch._add_batch_dim(tensor, axis, number)
        return tensor

    def unwrapped_shape(self, shape: Sequence[int], axes: Axes) -> list[int]:
        whole = list(shape)
        for count, axis in zip(self._counts, axes, strict=True):
            if axis is not None:
                whole.insert(axis, count)
        return whole

    def mapped(
        self, function: Callable[..., Any], inputs: Sequence[Axes], results: Sequence[Axes]
    ) -> Callable[..., Any]:
        """The function under new levels like these, which have ended by the time of backward."""
        for level in range(len(self.numbers)):
            in_dims = tuple(axes[level] for axes in inputs)
            out_dims: Any = tuple(axes[level] for axes in results)
            if any(axis is not None for axis in in_dims):
                function = torch.vmap(function, in_dims, out_dims)
        return function
