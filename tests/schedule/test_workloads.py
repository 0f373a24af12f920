import copy

import pytest
import torch

import loopfuse
import workloads as w
from oracle import assert_fuses, assert_same, outcome, randn
from small_workloads import cases


@pytest.mark.parametrize(("model", "xs"), list(cases()))
def test_matches_eager(model, xs):
    assert_fuses(model, xs, eager_steps=0)
    assert_fuses(model, xs, eager_steps=0, memory="low", calls=1)


@pytest.mark.parametrize(("model", "xs"), list(cases()))
def test_float32_is_about_as_accurate_as_eager(model, xs):
    exact = outcome(model, [xs])
    single = copy.deepcopy(model).float()
    xs = xs.detach().float().requires_grad_() if xs.is_floating_point() else xs
    eager, fused = outcome(single, [xs]), outcome(loopfuse.compile(single, strict=True), [xs])
    for want, theirs, ours in zip(
        *([value, *grads] for value, grads in (exact, eager, fused)), strict=True
    ):
        rounding = torch.finfo(torch.float32).eps * want.norm()
        assert (ours - want).norm() <= 3 * (theirs - want).norm() + rounding


@pytest.mark.parametrize(
    ("steps", "batch", "width"),
    [(300, 1, 32), (40, 27, 150), (9, 16, 16), (20, 130, 8), (5, 3, 300)],
)
def test_sizes_that_are_divided_differently(steps, batch, width):
    assert_fuses(w.LSTM(width).double(), randn(steps, batch, width), calls=1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    model, xs = w.GRU(21).double(), randn(13, 5, 21)
    with mode():
        assert_same(loopfuse.compile(model, strict=True)(xs), model(xs))


def test_a_new_length_or_batch_compiles_nothing():
    model = loopfuse.compile(w.LSTM(8).double(), strict=True)
    outcome(model, [randn(9, 8, 8)])
    before = loopfuse.stats()
    for steps, batch in [(17, 8), (9, 3), (50, 32)]:
        outcome(model, [randn(steps, batch, 8)])
    assert loopfuse.stats().compiles == before.compiles
    assert loopfuse.stats().fused_steps == before.fused_steps + 76
