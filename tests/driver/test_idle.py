"""Calls with nothing to fuse go to the original code, and a loop that turns up is still found."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse
from loopfuse._driver.idle import CALLS_PER_LOOK, FEWEST_IDLE_CALLS
from oracle import assert_same, fallbacks, fusing, randn

WARM = FEWEST_IDLE_CALLS + 2


def is_rewritten():
    return "_lf_hooks" in sys._getframe(1).f_code.co_freevars


class Repeats(nn.Module):
    def __init__(self, repeats):
        super().__init__()
        self.repeats, self.rewritten = repeats, []

    def forward(self, xs):
        self.rewritten.append(is_rewritten())
        h = xs[0]
        for t in range(self.repeats * len(xs)):
            h = torch.tanh(h + xs[t % len(xs)])
        return h


def test_short_calls_end_up_in_the_original_and_a_long_one_fuses_at_once():
    model, short, long = Repeats(1), randn(2, 3), randn(40, 3)
    compiled = loopfuse.compile(model)
    for _ in range(WARM):
        compiled(short)
    assert model.rewritten[0]
    assert not model.rewritten[-1]
    with fusing():
        assert_same(compiled(long), model(long))


@pytest.mark.parametrize(
    "wrap", [lambda xs: {"xs": xs}, lambda xs: (0, [xs]), lambda xs: SimpleNamespace(xs=xs)]
)
def test_a_long_sequence_inside_an_argument_fuses_at_once(wrap):
    def loop(batch):
        (xs,) = tensors_in(batch)
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h

    def tensors_in(batch):
        leaves = pytree.tree_leaves(getattr(batch, "__dict__", batch))
        return filter(torch.is_tensor, leaves)

    compiled = loopfuse.compile(loop)
    for _ in range(WARM):
        compiled(wrap(randn(2, 3)))
    with fusing():
        compiled(wrap(randn(40, 3)))


@pytest.mark.parametrize(
    "extra", [torch.device("cpu"), SimpleNamespace(rate=0.5), list(range(40)), object()]
)
def test_other_arguments_and_new_sizes_do_not_keep_a_call_from_the_original(extra):
    def model(xs, extra):
        return xs + is_rewritten()

    compiled = loopfuse.compile(model)
    results = [compiled(torch.zeros(600 + call), extra)[0] for call in range(WARM)]
    assert (results[0], results[-1]) == (1, 0)


def test_a_loop_that_an_attribute_has_lengthened_is_found():
    model, xs = Repeats(1), randn(2, 3)
    compiled = loopfuse.compile(model)
    for _ in range(WARM):
        compiled(xs)
    model.repeats = 30
    with fusing():
        for _ in range(CALLS_PER_LOOK):
            compiled(xs)
    with fusing():
        compiled(xs)


def test_a_mended_loop_fuses_at_its_next_call():
    def loop(xs, file):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
            if file[0]:
                file[0].flush()
        return h

    compiled, xs, file = loopfuse.compile(loop), randn(40, 3), [sys.stdout]
    with fallbacks() as messages:
        for _ in range(2 * WARM):
            compiled(xs, file)
    assert len(messages) == 1
    file[0] = None
    with fusing():
        compiled(xs, file)


def test_a_loop_that_a_refused_one_calls_only_later_fuses():
    def inner(h):
        for _ in range(40):
            h = torch.tanh(h + 1)
        return h

    def cell(x, h, seen):
        seen.append(is_rewritten())
        return torch.tanh(x + h)

    def outer(xs, seen):
        h = xs[0]
        for t, x in enumerate(xs):
            h = cell(x, h, seen)
            if t == 30:
                h = inner(h)
        return h

    compiled, xs, seen = loopfuse.compile(outer), randn(32, 3), []
    with fallbacks():
        for _ in range(2):
            compiled(xs[:28], seen)
        assert not seen[-1]
        for _ in range(3):
            with fusing(40):
                assert_same(compiled(xs, seen), outer(xs, []))


def test_a_while_that_ended_at_once_fuses_when_it_goes_on():
    def count_down(h, steps):
        while steps > 0:
            h, steps = torch.tanh(h + 1), steps - 1
        return h

    compiled, h = loopfuse.compile(count_down), randn(3)
    for _ in range(3):
        assert_same(compiled(h, 1), count_down(h, 1))
    with fusing(45):
        assert_same(compiled(h, 50), count_down(h, 50))


def test_a_short_loop_is_not_recorded_for_every_value_of_a_float():
    def loop(xs, slope):
        h = xs[0]
        for x in xs:
            h = nn.functional.leaky_relu(h / 2 + x, slope)
        return h

    compiled, xs = loopfuse.compile(loop), randn(30, 3)
    for call in range(12):
        before = loopfuse.stats().fused_steps
        assert_same(compiled(xs, 0.3 + call / 64), loop(xs, 0.3 + call / 64))
    assert loopfuse.stats().fused_steps == before
    with fusing():
        for _ in range(600):
            compiled(xs, 0.25)
    with fusing():
        compiled(xs, 0.25)


class Flushes(nn.Module):
    def __init__(self):
        super().__init__()
        self.flushes, self.rewritten = True, []

    def forward(self, xs, rate):
        self.rewritten.append(is_rewritten())
        h = xs[0]
        for x in xs:
            h = torch.tanh(rate * h + x)
            if self.flushes:
                sys.stdout.flush()
        return h


def test_a_refused_loop_ends_up_in_the_original_until_a_flag_changes():
    model, xs = Flushes(), randn(40, 3)
    compiled, before = loopfuse.compile(model), loopfuse.stats().eager_steps
    with fallbacks() as messages:
        for call in range(WARM):
            compiled(xs, 0.9 - call / 100)
    assert len(messages) == 1
    assert not model.rewritten[-1]
    assert loopfuse.stats().eager_steps - before == WARM * len(xs)
    model.flushes = False
    with fusing():
        assert_same(compiled(xs, 0.9), model(xs, 0.9))


def test_a_loop_that_a_mode_held_back_fuses_as_soon_as_it_ends():
    compiled, xs = loopfuse.compile(Repeats(1)), randn(40, 3)
    with fallbacks(), torch.autograd.set_detect_anomaly(True):
        for _ in range(WARM):
            compiled(xs)
    with fusing():
        compiled(xs)


def test_a_traced_call_among_idle_ones():
    compiled, xs = loopfuse.compile(Repeats(1)), randn(2, 3)
    for _ in range(WARM):
        compiled(xs)
    with fallbacks():
        traced = torch.jit.trace(lambda xs: compiled(xs), xs, check_trace=False)
    assert_same(traced(xs), compiled(xs))
