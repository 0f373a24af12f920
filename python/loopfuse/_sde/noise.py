"""The increments of Brownian motion over some steps, as (steps, kinds, batch, noises)."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.draws import default_generator


@dataclass
class Noises:
    """Without `bm`, they are standard normal numbers, which the kernel scales."""

    bm: Any
    shape: tuple[int, int]
    with_areas: bool
    like: Tensor

    def between(self, knots: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """The knots may go back in time."""
        if self.bm is None:
            shape = (len(knots) - 1, 1 + self.with_areas, *self.shape)
            dtype, device = self.like.dtype, self.like.device
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)
        times, is_backwards = knots.unbind(), bool(knots[0] > knots[-1])
        spans = [span[::-1] if is_backwards else span for span in itertools.pairwise(times)]
        if self.with_areas:
            parts = [part for span in spans for part in self.bm(*span, return_U=True)]
        else:
            parts = [self.bm(*span) for span in spans]
        return torch.stack(parts).view(len(spans), -1, *self.shape).to(self.like)

    def generator_now(self) -> torch.Generator:
        """One that will draw again what PyTorch's own draws next."""
        device = self.like.device
        return torch.Generator(device).set_state(default_generator(device).get_state())
