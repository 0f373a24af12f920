"""Loops in the forward and the backward of a custom autograd.Function."""

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import loopfuse
from oracle import assert_fuses, assert_same, assert_same_use, fusing, outcome, randn

STEPS = 40


def smooth(xs, decay):
    h, states = torch.zeros_like(xs[0]), []
    for x in xs:
        h = decay * h + x
        states.append(h)
    return torch.stack(states)


class Smooth(Function):
    @staticmethod
    def forward(ctx, xs, decay):
        ctx.decay = decay
        return smooth(xs, decay)

    @staticmethod
    def backward(ctx, gradients):
        total, result = torch.zeros_like(gradients[0]), []
        for t in reversed(range(len(gradients))):
            total = ctx.decay * total + gradients[t]
            result.insert(0, total)
        return 2 * torch.stack(result), None  # not the derivative, so that it shows who ran


class WithSetup(Smooth):
    @staticmethod
    def forward(xs, decay=0.25):
        return smooth(xs, decay)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.decay = inputs[1]


class WithOwnApply(Smooth):
    @classmethod
    def apply(cls, xs):
        return super().apply(xs, 0.75) + 1


def made_anew(xs):
    class Once(Function):
        @staticmethod
        def forward(ctx, xs):
            ctx.save_for_backward(ys := smooth(xs, 0.5))
            return ys

        @staticmethod
        @once_differentiable
        def backward(ctx, gradients):
            return smooth(gradients * ctx.saved_tensors[0], 0.5)

    return Once.apply(xs)


class Last(Function):
    @staticmethod
    def forward(ctx, xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h

    @staticmethod
    def backward(ctx, gradient):
        return smooth(gradient.expand(STEPS, 2, 3), 0.5)


stored_apply = Smooth.apply


@pytest.mark.parametrize(
    "model",
    [
        lambda xs: Smooth.apply(xs, 0.5),
        lambda xs: stored_apply(xs, 0.5),
        lambda xs: Smooth.apply(xs, 0.5).relu_(),
        lambda xs: WithSetup.apply(xs),
        lambda xs: WithOwnApply.apply(xs),
        lambda xs: Last.apply(xs).mul_(2),
        made_anew,
    ],
)
def test_both_passes_fuse(model):
    with fusing(2 * 2 * STEPS):
        assert_fuses(model, randn(STEPS, 2, 3))


def test_second_derivatives_go_through_the_fused_backward():
    def use(model):
        xs = randn(STEPS, 2, 3)
        ys = model(xs)
        (first,) = torch.autograd.grad(ys.sin().sum(), xs, create_graph=True)
        return type(ys.grad_fn).__name__, torch.autograd.grad(first.square().sum(), xs)

    assert_same_use(lambda xs: Smooth.apply(xs, 0.5), use)


def test_a_method_that_is_replaced_later_shows(monkeypatch):
    def model(xs):
        return Smooth.apply(xs, 0.5)

    compiled, xs = loopfuse.compile(model, strict=True), randn(STEPS, 3)
    kept = compiled(xs)
    monkeypatch.setattr(Smooth, "backward", staticmethod(lambda ctx, g: (smooth(g, 0.1), None)))
    assert_same(outcome(compiled, [xs]), outcome(model, [xs]))
    assert_same(*(torch.autograd.grad(ys.sum(), xs) for ys in (kept, model(xs))))


def test_a_class_that_watches_its_subclasses_gets_none():
    class Registered(Smooth):
        def __init_subclass__(cls):
            raise AssertionError

    with pytest.warns(loopfuse.FallbackWarning, match="loop in smooth "):
        loopfuse.compile(lambda xs: Registered.apply(xs, 0.5))(randn(STEPS, 3))


def test_a_refused_loop_in_backward_only_warns():
    class Strided(Function):
        @staticmethod
        def forward(ctx, xs):
            return xs.sum(0)

        @staticmethod
        def backward(ctx, h):
            result = []
            for _ in range(STEPS):
                h = h.as_strided((3,), (0,)).tanh()
                result.append(h)
            return torch.stack(result)

    y = loopfuse.compile(lambda xs: Strided.apply(xs), strict=True)(randn(STEPS, 3))
    with pytest.warns(loopfuse.FallbackWarning, match="(?s)loop in .*backward .*as_strided"):
        y.sum().backward()
