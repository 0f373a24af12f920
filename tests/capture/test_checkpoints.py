"""`torch.utils.checkpoint` inside a step."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import loopfuse
from oracle import assert_same, fallbacks, fusing, randn


class Model(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.cell, self.options = nn.Sequential(nn.Linear(4, 4), layer).double(), options

    def forward(self, xs):
        h = xs[0]
        for x in xs:
            h = checkpoint(self.cell, h + x, **self.options).tanh()
        return h


def after_backward(model, xs):
    """A reentrant checkpoint does not allow `autograd.grad`."""
    torch.manual_seed(0)
    xs = xs.detach().requires_grad_(xs.requires_grad)
    h = model(xs)
    if h.requires_grad:
        h.square().sum().backward()
    return h, xs.grad, [p.grad for p in model.parameters()], list(model.buffers()), torch.rand(1)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_fuses_with_dropout(use_reentrant):
    model, xs = Model(nn.Dropout(0.2), use_reentrant=use_reentrant), randn(30, 3, 4)
    compiled = loopfuse.compile(copy.deepcopy(model), strict=True)
    with fusing(28):
        assert_same(after_backward(compiled, xs), after_backward(model, xs))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("model", "grad"),
    [
        (Model(nn.BatchNorm1d(4), use_reentrant=False), True),
        (Model(nn.Dropout(0.2), use_reentrant=False, preserve_rng_state=False), True),
        (Model(nn.Identity(), use_reentrant=True), False),
    ],
)
def test_stays_in_pytorch_where_the_second_call_shows(model, grad):
    xs, compiled = randn(30, 3, 4, grad=grad), loopfuse.compile(copy.deepcopy(model))
    with fallbacks() as messages:
        assert_same(after_backward(compiled, xs), after_backward(model, xs))
    assert "checkpoint" in messages[0]
