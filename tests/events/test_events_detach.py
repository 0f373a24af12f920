"""What a neuron's methods may detach."""

import pytest
import torch
from torch import nn

import loopfuse
from event_networks import check_gradients, doubles, small_network
from loopfuse import events


class Gated(events.LIF):
    """`above(a, b)` is one where a > b. It gates a synapse, and a current while the state moves."""

    def __init__(self, above):
        super().__init__()
        self.above, self.level = above, nn.Parameter(doubles(0.4))

    def dynamics(self, x):
        rates = super().dynamics(x)
        return {**rates, "v": rates["v"] + 0.01 * self.above(x.v, self.level)}

    def on_spike(self, x, w):
        return {"i": x.i + w * (2 - self.above(w, self.level))}


def detached(a, b):
    return (a > b).double().detach()


def under_no_grad(a, b):
    with torch.no_grad():
        return (a - b > 0).double()


def spikes_and_gradients(above):
    times, sources, weight, delay = small_network(8)
    neuron = Gated(above)
    run = events.simulate(neuron, (times, sources), weight.requires_grad_(), delay, 40)
    spikes = run.times[run.neurons >= 0]
    return spikes, torch.autograd.grad(spikes.sum(), (weight, neuron.level))


RARER = [
    lambda a, b: (a > b).detach().double(),
    lambda a, b: (a > b).double().detach_(),
    lambda a, b: (a > b).double().data,
    lambda a, b: ((a - b).detach() > 0).double(),
    lambda a, b: torch.where(a > b, torch.ones_like(a), 0).detach(),
]


@pytest.mark.parametrize(
    "above",
    [
        detached,
        lambda a, b: (a.detach() > b).double(),
        under_no_grad,
        *(pytest.param(above, marks=pytest.mark.large) for above in RARER),
    ],
)
def test_detaching_a_comparison_changes_nothing(above):
    expected = spikes_and_gradients(lambda a, b: (a > b).double())
    torch.testing.assert_close(spikes_and_gradients(above), expected)


@pytest.mark.large
def test_the_time_at_which_a_detached_comparison_changes_has_its_gradient():
    check_gradients(Gated(detached), 8)


def smooth_under_no_grad(a, b):
    with torch.no_grad():
        doubled = 2 * b
    return a * doubled


def straight_through(a, b):
    soft = torch.sigmoid(a - b)
    return soft + ((a > b).double() - soft).detach()


@pytest.mark.parametrize(
    "above",
    [
        straight_through,
        smooth_under_no_grad,
        lambda a, b: (a.detach() * 2).detach(),
        lambda a, b: a.detach()[None][0],
        lambda a, b: a.data,
        lambda a, b: (2 * a).detach_(),
        lambda a, b: torch.zeros_like(a).add_(a.detach()),
        lambda a, b: ((a > 0) * b).detach(),
        lambda a, b: torch.where(a.detach() > b, a.detach(), 0),
    ],
)
def test_cutting_a_gradient_is_refused(above):
    with pytest.raises(loopfuse.CaptureError, match=r"detach\.py:\d+.*is detached"):
        spikes_and_gradients(above)
