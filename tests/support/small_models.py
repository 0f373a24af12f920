"""Models that tests in several folders use."""

import inspect

import torch
from torch import nn


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def by_strides(xs):
    h = xs[0]
    for x in xs:
        h = (h + x).as_strided(h.shape, (0, 1))
    return h


class Stateful(nn.Module):
    """Keeps its state and its count from call to call."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)
        self.register_buffer("trace", torch.zeros(3, 6))
        self.register_buffer("frozen", torch.tensor(False))
        self.h, self.calls, self.__leak = None, 0, 0.5

    def __setattr__(self, name, value):
        super().__setattr__(name, value * 1.0 if name == "h" and value is not None else value)

    @property
    def leak(self):
        return self.__leak

    def simulate(self, xs):
        self.h = None if self.h is None else self.h.detach()
        for x in xs:
            self.calls += 1
            self.h = x if self.h is None else torch.tanh(self.mix(self.h) + x / self.calls)
            if not self.frozen:
                self.trace = self.leak * self.trace + self.h.detach()
        return self.h, self.trace, self.calls

    def forward(self, xs):
        return self.simulate(xs)
