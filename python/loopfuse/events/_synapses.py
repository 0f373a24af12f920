"""Turns dense, masked or sparse matrices into lists of synapses, in a way that autograd follows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Synapses(NamedTuple):
    positions: Tensor | None  # in the flattened matrix, ascending; None stands for all
    weights: Tensor  # (synapses,) or (synapses, numbers)
    delays: Tensor | None


def _entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The positions and values of a sparse matrix."""
    matrix = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).coalesce()
    if matrix.sparse_dim() != 2:
        raise ValueError("a sparse matrix must be sparse along its first two axes, and no other")
    rows, columns = matrix.indices()
    return rows * matrix.shape[1] + columns, matrix.values()


def _pick(matrix: Tensor, positions: Tensor | None) -> Tensor:
    flat = matrix.flatten(0, 1)
    return flat if positions is None else flat.index_select(0, positions)


def _delays(delay: Tensor, weight: Tensor, positions: Tensor | None, count: int) -> Tensor:
    if delay.dim() == 0:
        return delay.expand(count)
    if delay.shape != weight.shape[:2]:
        raise ValueError(
            "delay must be a scalar or have the shape of weight's first two axes, "
            f"{tuple(weight.shape[:2])}, but its shape is {tuple(delay.shape)}"
        )
    if delay.layout == torch.strided:
        return _pick(delay, positions)
    own_positions, delays = _entries(delay)
    if positions is None or not torch.equal(own_positions, positions):
        raise ValueError("a sparse delay must have exactly one entry for each synapse")
    return delays


def list_synapses(weight: Tensor, delay: Tensor | None, mask: Tensor | None) -> Synapses:
    positions = None
    if mask is not None:
        if weight.layout != torch.strided:
            raise ValueError(
                "mask applies to a dense weight; a sparse one already leaves synapses out"
            )
        shape = weight.shape[:2]
        if mask.dtype != torch.bool or mask.shape != shape or mask.layout != torch.strided:
            raise ValueError(
                f"mask must be a dense bool tensor of shape {tuple(shape)}, "
                f"not {mask.dtype} of shape {tuple(mask.shape)}"
            )
        positions = mask.reshape(-1).nonzero()[:, 0]
    if weight.layout == torch.strided:
        weights = _pick(weight, positions)
    else:
        positions, weights = _entries(weight)
    delays = None if delay is None else _delays(delay, weight, positions, len(weights))
    return Synapses(positions, weights, delays)
