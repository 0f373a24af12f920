"""What compiling costs a model that gains nothing from it"""

import warnings

import torch
from torch import Tensor, nn

import loopfuse
from contestants import torch_call
from options import Options
from table import Table, milliseconds, ratio
from timing import race

STEPS, BATCH, WIDTH = 64, 8, 32


class Firing(nn.Module):
    """Every step lists the units that fire, so its results have no one shape."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, xs: Tensor) -> Tensor:
        h = torch.zeros_like(xs[0])
        self.fired = []
        for x in xs:
            h = torch.tanh(x + self.mix(h))
            self.fired.append(torch.nonzero(h > 0.5))
        return h


class NoLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, xs: Tensor) -> Tensor:
        return self.head(torch.relu(self.hidden(xs)) + xs)


def run(options: Options) -> None:
    table = Table("model", "mode", "compiled ms", "eager ms", "time ratio")
    inputs = torch.randn(STEPS, BATCH, WIDTH, requires_grad=True)
    for mode in options.modes:
        for name, model in {"falls back": Firing(), "has no loop": NoLoop()}.items():
            calls = {
                "compiled": torch_call(loopfuse.compile(model), inputs, mode),
                "eager": torch_call(model, inputs, mode),
            }
            fused_before = loopfuse.stats().fused_steps
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", loopfuse.FallbackWarning)
                compiled, eager = race(calls, options.rounds).values()
            if loopfuse.stats().fused_steps != fused_before:
                raise RuntimeError(f"the model that {name} ran fused steps")
            cost = ratio(compiled / eager)
            table.add(name, mode, milliseconds(compiled), milliseconds(eager), cost)
