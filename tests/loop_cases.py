"""What the files of small loops share. In them, each function with a given prefix is one case."""

from unittest import mock

import pytest
import torch

from loopfuse._launch import driver
from oracle import assert_fuses, assert_right, randn

STEPS, BATCH, WIDTH = 24, 3, 5


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def cases(namespace, prefix):
    return [pytest.param(f, id=name) for name, f in namespace.items() if name.startswith(prefix)]


def check_loop(loop):
    torch.manual_seed(0)
    xs, h, w = randn(STEPS, BATCH, WIDTH), randn(BATCH, WIDTH), randn(WIDTH, WIDTH, grad=False) / 2
    assert_fuses(loop, xs, h, w.requires_grad_())


def check_trap(trap):
    torch.manual_seed(0)
    with mock.patch.object(driver, "FEWEST_CALLS", 0):  # or the smallest would never be fused
        assert_right(trap, randn(40, 3, 4), randn(3, 4))
