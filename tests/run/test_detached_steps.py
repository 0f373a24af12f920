"""A result requires a gradient at just the steps at which eager's does."""

import pytest
import torch

from oracle import assert_fuses, assert_same_use, randn


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def truncates(xs, h, w):
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        if t % 4 == 0:
            h = h.detach()
    return h


def keeps_the_states(xs, h, w):
    states, cuts, total = [], [], 0
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        total = total + h.square().sum()
        h = h.detach() if t % 4 == 0 else h
        states.append(2 * h)
        if t % 4 == 0:
            cuts.append(h + 1)
    return states, torch.stack(cuts), total, h


def stays_cut_until_the_next_input(xs, h, w):
    states = []
    for t, x in enumerate(xs):
        if t % 7 == 0:
            h = cell(x, h, w)
        if t % 4 == 0:
            h = h.data
        h = h.sin()
        states.append(h)
    return states, h


def cuts_by_the_state(xs, h, w):
    states = []
    for x in xs:
        h = cell(x, h, w)
        if h.sum() > 0:
            h = h.detach()
        states.append(h * 1)
    return states, h


def resets(xs, h, w):
    out = torch.zeros_like(xs)
    for t, x in enumerate(xs):
        h = h * 0.5
        h += cell(x, h.detach().clone(), w)
        if t % 4 == 0:
            h = torch.zeros_like(h)
            out[t] = h + 1
    return out, h


def edits_at_some_steps(xs, h, w):
    states = []
    for t, x in enumerate(xs):
        h = h.detach().cos()
        if t % 4 == 0:
            h[0] += x[0] @ w
        states.append(h)
    return states, h


def gets_its_gradient_late(xs, h, w):
    a, b, c, states = h.detach(), h.detach() + 1, h.detach() + 2, []
    for x in xs:
        states.append(a.sin())
        a, b, c = b * 2, c * 2, cell(x, c, w)
    return states


def loses_its_gradient(xs, h, w):
    a, b, states = h, h * 2, []
    for x in xs.detach():
        states.append(a.sin())
        a, b = b * 2, x * 2
    return states, a


@pytest.mark.parametrize("steps", [41, 42])
@pytest.mark.parametrize(
    "loop",
    [
        truncates,
        keeps_the_states,
        stays_cut_until_the_next_input,
        cuts_by_the_state,
        resets,
        edits_at_some_steps,
        gets_its_gradient_late,
        loses_its_gradient,
    ],
)
def test_equals_eager(loop, steps):
    torch.manual_seed(0)
    assert_fuses(loop, randn(steps, 2, 3), randn(2, 3), randn(3, 3), eager_steps=8)


def test_a_detached_last_state_starts_a_new_graph():
    def use(loop):
        h, w = randn(2, 3), randn(3, 3)
        for _ in range(3):
            *_, total, h = loop(randn(41, 2, 3), h, w)
            total.backward()
        return w.grad, torch.from_numpy(h.numpy())

    assert_same_use(keeps_the_states, use)


def test_a_gradient_of_an_outer_transform_is_not_cut():
    def use(loop):
        xs, h, w = (each.detach() for each in (randn(10, 2, 3), randn(2, 3), randn(3, 3)))

        def inner(h, w):
            return torch.mul(*loop(xs, h, w[:2])).sum()

        by_transform = torch.func.grad(lambda w: torch.func.grad(inner)(h, w).sum())(w)
        slope = torch.func.grad(inner)(h, w.requires_grad_())
        return by_transform, torch.autograd.grad(slope.sum(), w)

    def apart(xs, a, b):
        for x in xs:
            a, b = (a + x).tanh(), (b + x).sin()
        return a, b

    assert_same_use(apart, use)
