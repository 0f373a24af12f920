"""An iterator that is made before its loop fuses, and is left as eager leaves it."""

import itertools
import sys

import pytest
import torch

import loopfuse
from loop_cases import cases, check_trap, falls_back, fuses
from oracle import randn


def unroll(items, h, step=lambda item: item):
    for item in items:
        h = torch.tanh(0.5 * h + step(item))
    return h


@fuses
def trap_iter(xs, h):
    items = iter(xs)
    return next(items), unroll(items, h), list(items)


@fuses
def trap_enumerate(xs, h):
    items = enumerate(xs, 3)
    next(items)
    for t, x in items:
        h = torch.tanh(h + x / t)
        if t == 30:
            break
    return h, next(items)


@fuses
def trap_count(xs, h):
    clock = itertools.count(5, -2)
    for t, x in zip(clock, xs):
        h = torch.tanh(h + x / t)
    return h, next(clock)


@fuses
def trap_count_alone(xs, h):
    clock = itertools.count()
    for t in clock:
        if t == len(xs):
            break
        h = torch.tanh(h + xs[t])
    return h, next(clock)


@fuses
def trap_zip_takes_one_more_of_its_longer_part(xs, h):
    longer = iter(range(100))
    items = zip(longer, xs)
    return unroll(items, h, lambda pair: pair[1] * pair[0]), next(longer)


@fuses
def trap_strict_zip_raises_in_the_end(xs, h):
    items = zip(xs, range(30), strict=True)
    try:
        for x, t in items:
            h = torch.tanh(h + x * t)
    except ValueError:
        return h


@fuses
def trap_pairwise(xs, h):
    items = itertools.pairwise(xs)
    return unroll(items, h, lambda pair: pair[1] - pair[0]), list(items)


@fuses
def trap_pairwise_once_started(xs, h):
    times = iter([0.01 * t * t for t in range(41)])
    items = itertools.pairwise(times)
    next(items)
    return unroll(items, h, lambda pair: pair[1] - pair[0])


@falls_back
def trap_pairwise_whose_source_has_moved_on(xs, h):
    times = iter([0.01 * t * t for t in range(41)])
    items = itertools.pairwise(times)
    next(items)
    next(times)
    return unroll(items, h, lambda pair: pair[1] - pair[0])


@fuses
def trap_the_step_sometimes_takes_an_item(xs, h):
    items = enumerate(xs)
    for t, x in items:
        h = torch.tanh(h + x)
        if t == 20:
            next(items)
    return h


@falls_back
def trap_one_iterator_twice(xs, h):
    items = iter(xs)
    return unroll(zip(items, items), h, lambda pair: pair[0] * pair[1])


@falls_back
def trap_the_step_replaces_what_pairwise_keeps(xs, h):
    items = list(xs)
    for t, (before, after) in enumerate(itertools.pairwise(items)):
        items[t + 1] = h = torch.tanh(h + before - after)
    return h


@falls_back
def trap_count_in_floats(xs, h):
    return unroll(zip(itertools.count(0.0, 0.1), xs), h, lambda pair: pair[0] * pair[1])


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_trap(trap):
    check_trap(trap)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="an islice no longer tells its state")
@pytest.mark.parametrize("bounds", [(30,), (3, 31, 3), (1, None, 2), (2, 100)])
def test_islice(bounds):
    @fuses
    def trap(xs, h):
        source = iter(xs)
        items = itertools.islice(source, *bounds)
        return next(items), unroll(items, h), list(source)

    check_trap(trap)


def test_a_short_iterator_only_warns_when_strict():
    def step(x):
        return x.as_strided(x.shape, (0, 1))

    compiled, xs = loopfuse.compile(unroll, strict=True), randn(30, 2, 3)
    with pytest.warns(loopfuse.FallbackWarning):
        compiled(iter(xs[:16]), xs[0], step)
    with pytest.raises(loopfuse.CaptureError):
        compiled(iter(xs), xs[0], step)
