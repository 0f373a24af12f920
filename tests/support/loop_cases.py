"""What the files of small loops share. In them, each function with a given prefix is one case."""

from unittest import mock

import pytest
import torch

from loopfuse._driver.policy import Policy
from oracle import assert_fuses, fate_when_right, randn

STEPS, BATCH, WIDTH = 24, 3, 5


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def shrinking(xs, w, sizes):
    h, states = xs[0], []
    for x, size in zip(xs, sizes, strict=True):
        h = torch.tanh(h[:size] @ w + x[:size])
        states.append(h)
    return torch.cat(states)


def cases(namespace, prefix):
    return [pytest.param(f, id=name) for name, f in namespace.items() if name.startswith(prefix)]


def check_loop(loop):
    torch.manual_seed(0)
    xs, h, w = randn(STEPS, BATCH, WIDTH), randn(BATCH, WIDTH), randn(WIDTH, WIDTH, grad=False) / 2
    assert_fuses(loop, xs, h, w.requires_grad_())


def _expecting(fuses, warns):
    def mark(trap):
        trap.expected = {"fuses": fuses, "warns": warns}
        return trap

    return mark


# Each trap has one of these, so that a loss of fusion shows, and so does a silent fallback.
fuses = _expecting(fuses=True, warns=False)
falls_back = _expecting(fuses=False, warns=True)
fuses_in_part = _expecting(fuses=True, warns=True)
ends_early = _expecting(fuses=False, warns=False)


def check_trap(trap):
    torch.manual_seed(0)
    with mock.patch.object(Policy, "wants_launch", return_value=True):  # however small the step
        assert fate_when_right(trap, randn(40, 3, 4), randn(3, 4)) == trap.expected
