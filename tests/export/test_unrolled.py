"""What cannot become a scan is unrolled, with a warning that says why."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import loopfuse
from exported_loops import WIDTH, Cell, run
from exporting import assert_like_eager, exported, scans_in
from oracle import mostly_large


def counting_while(cell, xs):
    h, t = xs[0], 0
    while t < len(xs):
        h, t = cell.step(xs[t], h), t + 1
    return h


def shared_list(cell, xs):
    h, out = xs[0], []
    kept = (out,)
    for x in xs:
        out.append(h := cell.step(x, h))
    return torch.stack(kept[0])


def returned_list(cell, xs):
    return run(cell, xs, range(len(xs)))


def elements_one_by_one(cell, xs):
    return torch.stack([*run(cell, xs, range(len(xs)))])


def listed_range(cell, xs):
    return run(cell, xs, list(range(len(xs))))[-1]


def two_free_loops(cell, xs):
    h = xs[0]
    for x in xs:
        for row in range(x.size(0)):
            h = h + x[row]
    return h


def python_draws(cell, xs):
    h = xs[0]
    for x in xs:
        h = cell.step(x, h) * min(1.0, 1 + random.random())
    return h


def large_integers(cell, xs):
    h, factorial = xs[0], 1
    for t, x in enumerate(xs, 1):
        factorial *= t
        h = h + x / factorial
    return h


def mirrored_buffer(cell, xs):
    out = xs.clone()
    for t in range(len(xs)):
        out[t] = cell.step(xs[t], out[len(xs) - 1 - t])
    return out


def growing_shape(cell, xs):
    h = xs[0]
    for x in xs:
        h = nn.functional.pad(h, (1, 0)) + x.sum()
    return h


CAUSES = {
    counting_while: "only a `for` loop",
    shared_list: "something outside the loop holds",
    returned_list: "torch.stack",
    elements_one_by_one: "torch.stack",
    listed_range: "numbers of a range",
    two_free_loops: "another loop of free length",
    python_draws: "only Python knows",
    large_integers: "64 bits",
    growing_shape: "must keep its type and shape",
}
AUTO = {0: Dim.AUTO, 1: Dim.AUTO}


@pytest.mark.parametrize("loop", mostly_large(CAUSES, quick=[shared_list, returned_list]))
def test_the_length_is_fixed_with_a_warning(loop):
    model, xs = Cell(loop).double(), torch.randn(6, 3, WIDTH, dtype=torch.float64)
    with pytest.warns(loopfuse.FallbackWarning) as caught:
        program = exported(model, xs, AUTO)
    assert any(
        CAUSES[loop] in str(w.message) and "example's length" in str(w.message) for w in caught
    )
    assert_like_eager(program.module(), model, torch.randn_like(xs))
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(torch.cat([xs, xs]))


def test_a_buffer_that_is_read_at_any_position_is_carried():
    model = Cell(mirrored_buffer).double()
    program = exported(model, torch.randn(6, 3, WIDTH, dtype=torch.float64))
    assert_like_eager(program.module(), model, torch.randn(9, 2, WIDTH, dtype=torch.float64))


def test_loopfuses_own_strict_raises():
    compiled = loopfuse.compile(Cell(shared_list), strict=True)
    with pytest.raises(loopfuse.CaptureError, match="not exported as a loop"):
        torch.export.export(compiled, (torch.randn(6, 3, WIDTH),), dynamic_shapes=(AUTO,))


@loopfuse.compile
class Decorated(Cell):
    def forward(self, xs):
        last, _ = loopfuse.scan(lambda h, x: (self.step(x, h), h), xs[0], xs)
        return last + torch.stack(self.loop(self, xs))


class WithHook(nn.Sequential):
    def __init__(self, loop):
        super().__init__(Cell(loop))
        self.register_forward_hook(lambda module, args, result: result[-1] * 2)


@pytest.mark.parametrize("kind", [Cell, Decorated, WithHook])
def test_a_strict_export_traces_the_original(kind):
    model, xs = kind(returned_list).double(), torch.randn(4, 3, WIDTH, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = exported(model, xs, {1: Dim("batch")}, strict=True)
    # Dynamo may go through a Sequential by itself, and so never meet the compiled method.
    assert kind is WithHook or any("strict=False" in str(w.message) for w in caught)
    assert scans_in(program) == 0
    assert_like_eager(program.module(), model, torch.randn(4, 5, WIDTH, dtype=torch.float64))
