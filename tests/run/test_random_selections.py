"""Draws whose number depends on a mask."""

import pytest
import torch

from loop_cases import cases
from oracle import assert_same_use, fusing, randn

STEPS = 60


def draws_new_potentials(xs):
    v = torch.zeros_like(xs[0])
    for x in xs:
        v = 0.9 * v + x
        fired = v > 1.5
        v[fired] = 0.1 * torch.randn_like(v[fired])
    return v


def draws_for_some_rows(xs):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(h + x + 0.1 * torch.randn_like(h)).clone()
        done = h.sum(1) > 0.5
        h[done] = torch.nn.functional.dropout(h[done], 0.5)
    return h


def draws_for_the_rows_of_a_transpose(xs):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(h + x).clone()
        done = h.sum(0) > 0
        h.T[done] = torch.rand_like(h.T[done])
    return h


def draws_winners(xs):
    v = torch.zeros_like(xs[0])
    for x in xs:
        v = 0.9 * v + x
        spikes = v > 2
        if spikes.any():
            rows = spikes.any(1)
            v[rows.nonzero(), torch.multinomial(spikes.double()[rows], 1)] = 0
    return v


def draws_winners_in_a_batch_of_one(xs):
    return draws_winners(xs[:, :1])


@pytest.mark.parametrize("loop", cases(globals(), "draws_"))
def test_the_numbers_and_the_generator_are_eagers(loop):
    def use(model):
        xs = randn(STEPS, 3, 8)
        result = model(xs)
        return result, torch.autograd.grad(result.sin().sum(), xs), torch.rand(3)

    for _ in range(2):
        with fusing(STEPS - 10):
            assert_same_use(loop, use)
