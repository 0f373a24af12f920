"""A tensor that a step edits under one name, and reads under another."""

from types import SimpleNamespace

import pytest
import torch

import loopfuse
from loop_cases import cases
from oracle import assert_fuses, assert_same, fusing, randn

STEPS = 30


def two_names_for_weights(xs):
    link = SimpleNamespace(weight=xs[0, 0].clone())
    rule, h = {"weight": link.weight}, xs[0]
    for x in xs:
        h = torch.tanh(h + x + link.weight)
        rule["weight"] -= 0.1 * h.mean(0)
        h = h + link.weight
    return h, link.weight, rule["weight"] is link.weight


def two_names_for_a_buffer(xs):
    holder = SimpleNamespace(out=xs.clone())
    out = holder.out
    for t in range(1, len(xs)):
        out[t] = torch.tanh(holder.out[t - 1] + xs[t])
    return holder.out


def two_names_of_which_one_is_replaced(xs):
    a = b = xs[0].clone()
    for x in xs:
        a += x
        b = torch.tanh(b + a)
    return a, b


def two_names_in_a_state_that_is_made_anew(xs):
    total = xs[0].clone()
    state = (xs[0], total)
    for x in xs:
        total += x
        state = (torch.tanh(state[0] + state[1]), state[1])
    return state, state[1] is total


@pytest.mark.parametrize("loop", cases(globals(), "two_names_"))
def test_an_edit_shows_under_each_name(loop):
    assert_fuses(loop, randn(STEPS, 2, 3))


def test_names_that_were_one_tensor_may_be_two_in_the_next_call():
    def loop(xs, read, edited):
        h = xs[0]
        for x in xs:
            edited += x
            h = torch.tanh(h + read)
        return h, read, edited

    def arguments(is_shared):
        first = xs[0].clone()
        return xs, first, first if is_shared else first.clone()

    compiled, xs = loopfuse.compile(loop, strict=True), randn(STEPS, 3)
    for is_shared in (True, False):
        with fusing(STEPS):
            assert_same(compiled(*arguments(is_shared)), loop(*arguments(is_shared)))
