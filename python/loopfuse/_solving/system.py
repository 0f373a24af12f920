"""A field with its parameters: what the solvers integrate."""

import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loopfuse._run.step import CompiledStep
from loopfuse._solving.field import Field


@dataclass
class System:
    """Solvers only run forwards. Their clock is the user's times `direction`."""

    origin: CompiledStep  # what `explain` reports its kernels under
    field: Field
    parameters: list[Tensor]
    direction: float
    rows: int = 0  # how many take steps of their own; 0 if the batch shares its steps
    saves_memory: bool = False

    def select(self, rows: Tensor) -> "System":
        """The same for just those rows."""
        parameters = [
            tensor
            if axis < 0
            else tensor.unflatten(axis, (self.rows, -1))
            .index_select(axis, rows)
            .flatten(axis, axis + 1)
            for tensor, axis in zip(self.parameters, self.field.row_axes, strict=True)
        ]
        return replace(self, parameters=parameters, rows=len(rows))


def padded(rows: list[int]) -> Tensor:
    """Repeat the last row up to a power of two, so that few row counts need preparing."""
    count = 1 << (len(rows) - 1).bit_length()
    return torch.tensor(rows + rows[-1:] * (count - len(rows)), device="cpu")


def float64(values: Iterable[float]) -> Tensor:
    """A vector on the CPU. `torch.tensor` takes several times as long."""
    return torch.frombuffer(array.array("d", values), dtype=torch.float64)
