"""What a launch gains over PyTorch, by the core's estimates; see src/schedule/launch_costs.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._plan import sources
from loopfuse._plan.plan import Plan
from loopfuse._plan.stretch import Stretch
from loopfuse._run.step import CompiledStep

MORE_WORK = Refusal(
    "a kernel would work on the whole of a tensor of which the step uses only a small part",
    "pass `strict=True`",
)


class Payoff(NamedTuple):
    eager_step: float
    fused_step: float
    start: float

    def gain(self, kept: int, runs: list[int]) -> float:
        """Of running the kernel over so many steps each time, to keep some."""
        return kept * self.eager_step - sum(runs) * self.fused_step - len(runs) * self.start


def payoff_of(plan: Plan, step: CompiledStep, stretch: Stretch) -> Payoff:
    share, copied, gathered = 0.0, 0, 0
    for source in plan.sized_sources:
        match source:
            case sources.Interval(start, stop, size):
                starts, stops = map(stretch.scalars.per_step, (start, stop))
                share = max(share, (sum(stops) - sum(starts)) / (size * len(stops)))
            case sources.Padded(sources.Joined(read)):
                gathered += len(stretch.values[read])
            case sources.Padded(sources.Written(base, is_ring=True)):
                ring = stretch.base(base)
                copied += ring.numel() if isinstance(ring, Tensor) else 0
                gathered += 0 if isinstance(ring, Tensor) else len(ring)
    costs = step.loop.executable.costs(torch.is_grad_enabled(), share or 1, copied, gathered)
    return Payoff(*costs)
