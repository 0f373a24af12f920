"""Recurrences around one step function, for tests of what a step may compute."""

import torch
from torch import nn

import loopfuse
from oracle import assert_fuses, randn

STEPS, BATCH, WIDTH = 9, 4, 6


class Around(nn.Module):
    """`step(self, h, x)` gives the next state. Other arguments become members."""

    def __init__(self, step, **members):
        super().__init__()
        self.step, self.mix = step, nn.Linear(WIDTH, WIDTH)
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, xs):
        h, states = torch.tanh(xs[0]), []
        for x in xs:
            h = self.step(self, h, x)
            states.append(h)
        return torch.stack(states), list(self.buffers())


def sequence(grad=True):
    return randn(STEPS, BATCH, WIDTH, grad=grad)


def host_calls(model, *args):
    """The names of the ops that the fused loop has PyTorch run."""
    (loop,) = loopfuse.explain(loopfuse.compile(model, strict=True), *args).loops
    assert loop.fused
    return [call.split()[0] for call in loop.host_calls]


def assert_native(model, *args, **options):
    args = args or (sequence(),)
    assert_fuses(model, *args, **options)
    assert host_calls(model, *args) == []
