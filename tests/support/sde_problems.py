"""Stochastic equations for the tests, and the comparison with torchsde."""

import torch
import torchsde
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse

BATCH, WIDTH = 4, 3
CHANNELS = {"diagonal": WIDTH, "scalar": 1, "additive": 2, "general": 2}
TIMES = [0.1, 0.13, 0.35, 0.62]  # which no step ends at


class Network(nn.Module):
    def __init__(self, noise_type="diagonal", sde_type="ito"):
        super().__init__()
        torch.manual_seed(0)
        self.noise_type, self.sde_type = noise_type, sde_type
        self.layer = nn.Linear(WIDTH, WIDTH)
        shape = (WIDTH,) if noise_type == "diagonal" else (WIDTH, CHANNELS[noise_type])
        self.spread = nn.Parameter(torch.randn(shape))
        self.double()

    def f(self, t, y):
        return torch.tanh(self.layer(y)) * torch.cos(3 * t) - y

    def g(self, t, y):
        if self.noise_type == "diagonal":
            return torch.sigmoid(self.spread * y + t)
        if self.noise_type == "additive":
            return (self.spread.exp() * (1 + t)).expand(len(y), -1, -1)
        return torch.sin(self.spread * (y + y.mean(1, keepdim=True))[:, :, None] + t)

    def h(self, t, y):
        return -y * self.spread.mean()


def first_state():
    return torch.linspace(-1, 2, BATCH * WIDTH).double().view(BATCH, WIDTH).requires_grad_()


def brownian(channels, end=1.0):
    """Each call gives the same path, if it is asked the same questions."""
    return torchsde.BrownianInterval(
        0.0,
        end,
        (BATCH, channels),
        torch.float64,
        torch.get_default_device(),
        entropy=1,
        levy_area_approximation="space-time",
    )


def outcome(solver, sde, ts=TIMES, leaves=(), **arguments):
    """The result, and the gradients of a fixed loss on it."""
    y0 = first_state()
    result = solver(sde, y0, ts, **{"dt": 0.04} | arguments)
    outputs = [x for x in pytree.tree_leaves(result) if x.requires_grad]
    loss = sum((x * torch.arange(x.numel()).view(x.shape).to(x).cos()).sum() for x in outputs)
    leaves = [y0, *sde.parameters(), *leaves]
    return result, torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)


def assert_like_torchsde(sde, solver="sdeint", options=None, **arguments):
    channels = CHANNELS[sde.noise_type]
    channels += bool(arguments.get("logqp")) and sde.noise_type == "diagonal"
    expected = outcome(
        getattr(torchsde, solver), sde, bm=brownian(channels), options=options, **arguments
    )
    options = (options or {}) | {"strict": True}
    actual = outcome(
        getattr(loopfuse, solver), sde, bm=brownian(channels), options=options, **arguments
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
