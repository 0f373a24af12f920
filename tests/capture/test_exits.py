"""Loops whose path depends on the values of tensors: exits, `while`, and branches."""

import random

import pytest
import torch

import loopfuse
from loop_cases import cell
from oracle import assert_fuses, assert_same, assert_same_use, fate_when_right, fusing, randn

STEPS = 120


def breaks(xs, h, w, flags):
    states, seen = [], 0
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        states.append(h)
        if (flags[t] * h.abs()).sum() > 0:
            break
        seen += 1
    return torch.stack(states), h, t, seen


def returns(xs, h, w, flags):
    out = torch.zeros_like(xs)
    for t in range(len(xs)):
        if (flags[t] * h.abs()).max().item() > 0:
            return out, h, "early"
        out[t] = h = cell(xs[t], h, w)
    return out, h, "late"


def checks_first(xs, h, w, flags):
    t = 0
    while t < len(xs) and not (flags[t] * h).any():
        h, t = cell(xs[t], h, w), t + 1
    return h, t


def leaves_a_temporary(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        pushed = h @ w
        h = torch.tanh(x + pushed)
        if (flag * h).any():
            break
    else:
        h = -h
    return h, pushed


def edits_in_place(xs, h, w, flags):
    total = torch.zeros_like(h)
    for x, flag in zip(xs, flags, strict=True):
        h = cell(x, h, w)
        total += h
        if (flag * h).any():
            break
    return total


@pytest.mark.parametrize("end", [0, 1, 2, 20, 31, 32, 33, 100, STEPS - 1, STEPS])
@pytest.mark.parametrize(
    "loop", [breaks, returns, checks_first, leaves_a_temporary, edits_in_place]
)
def test_an_exit_at_any_step(loop, end):
    flags = (torch.arange(STEPS) == end).double()
    args = randn(STEPS, 3, 4), randn(3, 4), randn(4, 4), flags
    if end >= 20:
        assert_fuses(loop, *args, eager_steps=5)
    else:
        fate_when_right(loop, *args)


def test_a_while_until_it_settles():
    def settle(x, w):
        h, change, count = torch.zeros_like(x), 1.0, 0
        while change > 1e-9:
            following = 0.8 * h + 0.2 * cell(x, h, 0.1 * w)
            change, h, count = (following - h).abs().max().item(), following, count + 1
        return h, count

    assert_fuses(settle, randn(3, 4), randn(4, 4))


def test_an_index_that_is_bad_only_past_the_exit():
    def walk(table):
        place, total = torch.tensor(0), table[0] * 0
        while place < len(table):
            total, place = total.tanh() + table[place], place + 1
        return total

    assert_fuses(walk, randn(50, 4), eager_steps=6)


def test_nan_past_the_exit_reaches_no_gradient():
    def countdown(x):
        level = x.detach() * 0 + 20.5
        for _ in range(100):
            x, level = x.tanh() * level.sqrt(), level - 1
            if level.min() < 0:
                break
        return x

    assert_fuses(countdown, randn(3))


def test_a_branch_that_flips_at_every_few_steps():
    def loop(xs, h, w):
        ups = []
        for x in xs:
            if (h + x).sum() > 0:
                h = cell(x, h, w)
                ups.append(h)
            else:
                h = 0.5 * h - x
        return h, ups

    assert_fuses(loop, randn(200, 3, 4), randn(3, 4), randn(4, 4), eager_steps=8)


def test_no_number_is_drawn_for_the_steps_past_the_exit():
    def loop(h):
        level = h * 0
        while level.max() < 45:
            h, level = (h + torch.randn_like(h) + random.random()).tanh(), level + 1
        return h

    def use(model):
        random.seed(0)
        return model(torch.zeros(3, dtype=torch.float64)), random.random(), torch.rand(1)

    assert_same_use(loop, use)


def test_an_error_in_python_is_raised_at_its_step():
    def loop(h, log):
        for _ in range(100):
            h = h - 1
            log.append(1 / h.item())

    expected, actual = [], []
    with pytest.raises(ZeroDivisionError):
        loop(torch.tensor(50.0), expected)
    with fusing(40), pytest.raises(ZeroDivisionError):
        loopfuse.compile(loop, strict=True)(torch.tensor(50.0), actual)
    assert_same(actual, expected)


def test_an_exit_when_two_tensors_are_close():
    def settle(x, w):
        h = torch.zeros_like(x)
        for _ in range(500):
            following = 0.8 * h + 0.2 * cell(x, h, 0.1 * w)
            if torch.allclose(following, h, atol=1e-7) or following.equal(x):
                break
            h = following
        return h

    assert_fuses(settle, randn(3, 4), randn(4, 4))
