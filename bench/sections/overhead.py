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


class GrowingHistory(nn.Module):
    """Every step reads a longer history, so no one kernel describes them all."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, xs: Tensor) -> Tensor:
        history = torch.zeros_like(xs[:1])
        for x in xs:
            h = torch.tanh(x + self.mix(history.mean(0)))
            history = torch.cat([history, h[None]])
        return history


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
        for name, model in {"falls back": GrowingHistory(), "has no loop": NoLoop()}.items():
            calls = {
                "compiled": torch_call(loopfuse.compile(model), inputs, mode),
                "eager": torch_call(model, inputs, mode),
            }
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", loopfuse.FallbackWarning)
                compiled, eager = race(calls, options.rounds).values()
            cost = ratio(compiled / eager)
            table.add(name, mode, milliseconds(compiled), milliseconds(eager), cost)
