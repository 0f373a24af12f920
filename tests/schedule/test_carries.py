"""States that are overwritten in place, or that trade their memory with another array."""

import pytest
import torch

from loop_cases import cases
from oracle import assert_fuses, randn


def loop_swaps(xs, a, b, c):
    for x in xs:
        a, b, c = b, a, torch.tanh(c + a * x)
    return a, b, c


def loop_shifts(xs, a, b, c):
    for x in xs:
        a, b, c = torch.cat([a[:, 1:], (c * x)[:, :1]], 1), a, b
    return a, b, c


def loop_gives_one_value_to_two_states(xs, a, b, c):
    for x in xs:
        c = c * b.sum(1, keepdim=True).tanh() + a.flip(1)
        a = b = torch.cat([x[:, :7], c[:, 7:] / 2], 1)
    return a, b, c


def loop_reads_its_state_elsewhere(xs, a, b, c):
    for x in xs:
        a, b, c = a.flip(1) + x, b - b[:, :1], c.gather(1, x.argsort(1)) + x
    return a, b, c


def loop_scatters_by_its_state(xs, a, b, c):
    places = a.argsort(1)
    for x in xs:
        b, places = b.scatter_add(1, places, x) / 2, (places * 5 + 1) % 48
    return b


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_it_is_right(loop, memory):
    states = [randn(3, 48) for _ in range(3)]
    assert_fuses(loop, randn(11, 3, 48), *states, calls=1, memory=memory)
