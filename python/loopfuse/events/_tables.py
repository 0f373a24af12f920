"""Lays out values that may differ by trial and by neuron as tables of real numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Population(NamedTuple):
    batch: int
    neurons: int

    def fits(self, value: Tensor) -> bool:
        """Whether it broadcasts to (batch, neurons)."""
        pairs = zip(reversed(value.shape), (self.neurons, self.batch), strict=False)
        return value.dim() <= 2 and all(size in (1, full) for size, full in pairs)

    def check(self, name: str, value: Tensor) -> None:
        if not self.fits(value):
            raise ValueError(
                f"{name} must be a scalar or have the shape (neurons,), (batch, neurons) or "
                f"(batch, 1), with {self.neurons} neurons and a batch of {self.batch}, "
                f"but its shape is {tuple(value.shape)}"
            )


def real_parts(value: Tensor) -> tuple[Tensor, ...]:
    return (value.real, value.imag) if value.is_complex() else (value,)


def table(values: Mapping[str, Tensor]) -> Tensor:
    """(1 or batch, 1 or neurons, columns): a column for each value, or two for a complex one."""
    if not values:
        return torch.zeros(1, 1, 0, dtype=torch.float64, device="cpu")
    columns = [part.to(torch.float64) for value in values.values() for part in real_parts(value)]
    stacked = torch.stack(torch.broadcast_tensors(*columns), dim=-1)
    if stacked.isnan().any():
        name = next(name for name, value in values.items() if value.isnan().any())
        raise ValueError(f"{name} holds NaN")
    missing_axes = (1,) * (3 - stacked.dim())
    return stacked.reshape(missing_axes + stacked.shape)


def read_table(columns: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `table(like)`, for columns that hold other numbers."""
    parts = iter(columns.unbind(-1))
    return {
        name: torch.complex(next(parts), next(parts)) if value.is_complex() else next(parts)
        for name, value in like.items()
    }
