"""The transforms of torch.func and of forward mode that are around a loop, and their tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


class Transforms(NamedTuple):
    """Those that can tell a step from its recording. A `grad` cannot."""

    maps: bool = False
    has_tangents: bool = False
    nests_tangents: bool = False


_NONE = Transforms()


def has_tangents() -> bool:
    """Under `torch.func.jvp` too."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or has_tangents()


def active_transforms() -> Transforms:
    if not is_transformed():
        return _NONE
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    nests_tangents = kinds.count(_functorch.TransformType.Jvp) > 1
    return Transforms(_functorch.TransformType.Vmap in kinds, has_tangents(), nests_tangents)


def is_batched(tensor: Tensor) -> bool:
    return bool(_functorch.is_batchedtensor(tensor) or _functorch.is_legacy_batchedtensor(tensor))


def in_any_member(flags: Tensor) -> Tensor:
    """For a batch of gradients under `vmap`, one plain flag for each step."""
    while _functorch.is_functorch_wrapped_tensor(flags):
        axis, flags = _functorch.maybe_get_bdim(flags), _functorch.get_unwrapped(flags)
        with torch._C._DisableFuncTorch():
            flags = flags.any(axis) if axis >= 0 else flags
    level = 0
    while _functorch.is_legacy_batchedtensor(flags):
        level += 1
        flags = torch._remove_batch_dim(flags, level, 1, 0).sum(0) > 0
    return flags


def is_mapped(tensor: Tensor) -> bool:
    """On any level."""
    return unwrapped(tensor).dim() > tensor.dim()


def is_tracked(tensor: Tensor) -> bool:
    """Whether it requires a gradient, for the innermost transform or for anything around that."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that ATen sees for one of torch.func's."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def levels_of(tensor: Tensor) -> list[Tensor]:
    """The tensor, and all that it wraps."""
    levels = [tensor]
    while _functorch.is_functorch_wrapped_tensor(levels[-1]):
        levels.append(_functorch.get_unwrapped(levels[-1]))
    return levels


def edges_of(tensor: Tensor) -> list[tuple[Any, int]]:
    """Its `grad_fn` and its number among that node's results, on each level that has one."""
    return [(t.grad_fn, t.output_nr) for t in levels_of(tensor) if t.grad_fn is not None]


def first_member(tensor: Tensor) -> Tensor:
    """As `unwrapped`, but of the shape that the user sees. No transform may be active."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    axis, inner = _functorch.maybe_get_bdim(tensor), first_member(_functorch.get_unwrapped(tensor))
    return inner if axis < 0 else inner.select(axis, 0)


def tangent_of(tensor: Tensor) -> Tensor | None:
    """On the innermost level of forward mode, and so below any `vmap` inside that."""
    if not has_tangents():
        return None
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return forward_ad.unpack_dual(tensor).tangent
