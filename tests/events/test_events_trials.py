"""Parameters, initial states and refractory periods that differ from trial to trial."""

import pytest
import torch

import loopfuse
from event_networks import doubles, small_network
from loopfuse import events


def run_with(kind, inputs, weight, delay, tau_m, tau_s, v_reset, start, refractory):
    neuron = kind(tau_m=tau_m, tau_s=tau_s, v_reset=v_reset)
    neuron.state["v"] = start
    return events.simulate(neuron, inputs, weight, delay, 40, sample_at=[25], refractory=refractory)


def loss(run):
    return run.times[run.neurons >= 0].sin().sum() + run.samples["v"].square().sum()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("kind", "rows"),
    [(events.LIF, 3), (events.LIF, 5), pytest.param(events.QIF, 4, marks=pytest.mark.large)],
)
def test_a_batch_equals_its_trials_run_one_by_one(kind, rows, threads):
    times, sources, weight, delay = small_network(8, rows=rows)
    ranges = {
        "tau_m": (8, 20, (rows, 3)),
        "tau_s": (4, 6, (rows, 1)),
        "v_reset": (-0.3, 0, (3,)),
        "start": (0, 0.5, (rows, 3)),
        "refractory": (0.5, 2, (rows, 1)),
    }
    values = {
        name: torch.empty(shape, dtype=torch.float64).uniform_(low, high).requires_grad_()
        for name, (low, high, shape) in ranges.items()
    }
    leaves = [weight.requires_grad_(), delay.requires_grad_(), *values.values()]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        batch = run_with(kind, (times, sources), weight, delay, **values)
        found = torch.autograd.grad(loss(batch), leaves)
    finally:
        torch.set_num_threads(before)

    total = 0
    for row in range(rows):
        own = {name: value.expand(rows, 3)[row] for name, value in values.items()}
        run = run_with(kind, (times[row, None], sources[row, None]), weight, delay, **own)
        assert run.times.numel() > 2
        assert torch.equal(batch.times[row, batch.neurons[row] >= 0], run.times[0])
        total = total + loss(run)
    torch.testing.assert_close(found, torch.autograd.grad(total, leaves))


class Driven(events.Neuron):
    state = {"v": 0.0}

    def __init__(self, current, view=lambda current: current):
        super().__init__()
        self.current, self.view = current, view

    def dynamics(self, x):
        return {"v": (self.view(self.current) - x.v) / 10}

    def threshold(self, x):
        return x.v - 1

    def reset(self, x):
        return {"v": 0.0}

    def on_spike(self, x, w):
        return {}


def without_input(neuron, rows, neurons):
    nothing = torch.zeros(rows, 0), torch.zeros(rows, 0, dtype=torch.long)
    return events.simulate(neuron, nothing, torch.zeros(neurons, neurons).double(), None, 30)


@pytest.mark.parametrize("shape", [(2, 3), (2, 1), (1, 3)])
def test_a_current_for_each_trial_follows_the_closed_form(shape):
    current = (1.5 + torch.rand(shape, dtype=torch.float64)).requires_grad_()
    found = without_input(Driven(current), 2, 3).first_spikes()
    expected = (10 * torch.log(current / (current - 1))).expand(2, 3)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), current) for t in (found, expected)))


@pytest.mark.parametrize("shape", [(2,), (3, 2), (4, 3), (1, 2, 3)])
def test_another_shape_is_named(shape):
    with pytest.raises(ValueError, match=r"Driven\.current must .* 3 neurons and a batch of 2"):
        without_input(Driven(torch.ones(shape)), 2, 3)


@pytest.mark.parametrize(
    ("current", "view"),
    [
        (doubles([2, 3]), lambda current: current[:, None]),
        (doubles([[2], [3]]), lambda current: current[:, 0]),
        (doubles([[2, 3], [4, 5]]), lambda current: current.T),
        (doubles([[2, 3], [4, 5]]), lambda current: current[0]),
        (doubles([[2, 3], [4, 5]]), lambda current: current.mean(0)),
    ],
)
def test_trials_and_neurons_are_told_apart_when_they_are_as_many(current, view):
    with pytest.raises(loopfuse.CaptureError, match=r"its own values|one element per neuron"):
        without_input(Driven(current, view), 2, 2)


def test_a_result_may_be_a_column_of_neurons():
    class Column(events.LIF):
        def threshold(self, x):
            return super().threshold(x)[:, None]

    times, sources, weight, delay = small_network(8, rows=2)
    runs = [
        events.simulate(kind(), (times, sources), weight, delay, 40)
        for kind in (Column, events.LIF)
    ]
    assert runs[0].times.isfinite().any()
    assert torch.equal(runs[0].times, runs[1].times)
