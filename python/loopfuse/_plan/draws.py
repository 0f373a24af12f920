"""A random call of a step. Each is the very call that PyTorch would make."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Draw:
    method: str  # of Tensor, that fills it; or "native_dropout", for that op's mask
    parameters: tuple[Any, ...]
    generator: torch.Generator | None
    sample: Tensor  # with the strides of the tensor that eager fills, which decide the order
    mask: Any  # the condition under which the step draws, or None for always
    shape: tuple[Any, ...] | None = (
        None  # if it changes: numbers, and scalars for the sizes that do
    )
    whole: tuple[Any, ...] | None = None  # then the input's shape is the largest that this has

    def fill(self, tensor: Tensor) -> Tensor:
        if self.method == "native_dropout":  # it takes no generator
            return tensor.copy_(torch.native_dropout(tensor, self.parameters[0], True)[1])
        filled: Tensor = getattr(tensor, self.method)(*self.parameters, generator=self.generator)
        return filled
