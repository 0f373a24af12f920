"""Equations for the tests of the solvers, and the comparison with torchdiffeq."""

import torch
import torchdiffeq
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse


def double(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, dtype=torch.float64)
        self.leak = 0.5
        self.nfe = 0

    def forward(self, t, y):
        self.nfe += 1
        return torch.tanh(self.layer(y)) * torch.cos(3 * t) - self.leak * y


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(double([0.7, -0.4]))
        self.nfe = 0

    def forward(self, t, state):
        self.nfe += 1
        x, level = state
        return torch.sin(x * self.gain) - level * x, x.mean() * t


def network_problem(backwards=False):
    torch.manual_seed(0)
    times = [0.25, 0.375, 0.9, 1.0, 2.25]
    y0 = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    return Network(), y0, double(times[::-1] if backwards else times, grad=True)


def outcome(solver, func, y0, t, leaves=(), **arguments):
    """The result, the gradients of a fixed loss on it, and the calls that both took."""
    before = getattr(func, "nfe", 0)
    result = solver(func, y0, t, **arguments)
    parameters = func.parameters() if isinstance(func, nn.Module) else ()
    leaves = [x for x in (*pytree.tree_leaves(y0), t, *parameters, *leaves) if x.requires_grad]
    outputs = [x for x in pytree.tree_leaves(result) if x.requires_grad]
    loss = sum((x * torch.arange(x.numel()).view(x.shape).to(x).cos()).sum() for x in outputs)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if outputs else ()
    return result, gradients, getattr(func, "nfe", 0) - before


def assert_like_torchdiffeq(func, y0, t, solver="odeint", tolerance=1e-10, **arguments):
    *expected, expected_calls = outcome(getattr(torchdiffeq, solver), func, y0, t, **arguments)
    arguments["options"] = arguments.get("options", {}) | {"strict": True}
    *actual, calls = outcome(getattr(loopfuse, solver), func, y0, t, **arguments)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert calls == expected_calls
