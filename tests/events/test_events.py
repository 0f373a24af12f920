"""Spike times and gradients, against the reference, closed forms and finite differences."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import event_reference as reference
from event_networks import (
    TIGHT,
    alone,
    check_gradients,
    doubles,
    one_synapse,
    small_network,
)
from loopfuse import events


class ResonantBySolver(events.Resonant):
    """The same crossings, from a threshold that is not affine."""

    def threshold(self, x):
        return torch.sinh(x.v - self.v_threshold)


def compare_with_reference(neuron_type, example, **options):
    parameters, (times, sources), weight, delay, t_end = example
    leaves = [leaf.requires_grad_() for leaf in (*vars(parameters).values(), times, weight, delay)]
    expected, senders = reference.simulate(parameters, (times, sources), weight, delay, t_end)
    neuron = neuron_type(*vars(parameters).values())
    run = events.simulate(neuron, (times[None], sources[None]), weight, delay, t_end, **options)

    assert len(senders) > 3
    assert run.neurons[0].tolist() == senders.tolist()
    torch.testing.assert_close(run.times[0], expected, rtol=0, atol=1e-8)
    found, wanted = (torch.autograd.grad(t.sin().mean(), leaves) for t in (run.times, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize("regime", reference.REGIMES)
def test_agrees_with_the_reference(regime):
    compare_with_reference(events.Resonant, reference.example(regime))


@pytest.mark.parametrize("regime", ["underdamped", "degenerate"])
def test_agrees_with_the_reference_over_long_silences(regime):
    parameters, (times, sources), weight, delay, _ = reference.example(regime, 1, 2)
    compare_with_reference(events.Resonant, (parameters, (4 * times, sources), weight, delay, 170))


def test_the_solver_agrees_with_the_reference():
    example = reference.example("underdamped")
    compare_with_reference(ResonantBySolver, example, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("neuron", "scale", "options"),
    [
        (events.LIF, 5, {}),
        (events.LIF, 8, {"refractory": doubles([1.0, 2.0, 3.0])}),
        (events.Resonant, 6, {}),
        (events.QIF, 3, TIGHT),
        (events.QIF, 5, {"refractory": doubles(2.0), **TIGHT}),
        (events.Izhikevich, 8, TIGHT),
        (events.AdEx, 50, TIGHT),
    ],
)
def test_gradients_match_finite_differences(neuron, scale, options):
    check_gradients(neuron(), scale, **options)


class Phases(events.Neuron):
    """Rises to a peak, where it sends its spike, and then recovers under a switched conductance."""

    state = {"v": 0.0, "i": 0.0, "phase": 0.0, "g": 1.0}

    def __init__(self):
        super().__init__()
        self.recovery = nn.Parameter(doubles([20.0, 25.0, 30.0]))
        self.onset = nn.Parameter(doubles(0.8))

    def dynamics(self, x):
        drive = torch.where(x.phase == 1, 30, x.i)
        return {"v": (drive - x.g * x.v) / 10, "i": -x.i / 5, "g": torch.zeros_like(x.g)}

    def threshold(self, x):
        return x.v - 2

    def reset(self, x):
        return {"phase": 2, "g": self.recovery}

    def on_spike(self, x, w):
        return {"i": x.i + w}

    def switches(self, x):
        return [
            (torch.where(x.phase == 0, x.v - self.onset, -1), {"phase": 1}),
            (torch.where(x.phase == 2, 0.6 - x.v, -1), {"phase": 0, "g": 1}),
        ]


def test_only_one_phase_sends_a_spike():
    times, sources, weight, delay = small_network(3)
    at = torch.linspace(0, 40, 2001)
    run = events.simulate(Phases(), (times, sources), weight, delay, 40, sample_at=at)
    phase = run.samples["phase"]
    peaks = ((phase[:, :-1] == 1) & (phase[:, 1:] == 2)).sum(dim=(1, 2))
    assert peaks.tolist() == (run.neurons >= 0).sum(dim=1).tolist()
    assert peaks.min() > 3


def test_constant_states_leave_a_neuron_exact():
    times, sources, weight, delay = small_network(3)
    loose, tight = (
        events.simulate(Phases(), (times, sources), weight, delay, 40, rtol=rtol)
        for rtol in (1e-2, 1e-12)
    )
    assert torch.equal(loose.times, tight.times)


def test_gradients_pass_through_switches():
    check_gradients(Phases(), 3)


class Plastic(events.Neuron):
    """Each arrival lifts v at once, and changes the leak for good."""

    state = {"v": 0.0, "leak": 0.05}
    doubled = torch.tensor([True, False, True])
    count = torch.tensor(2)

    def dynamics(self, x):
        return {"v": 0.02 - x.leak * x.v}

    def threshold(self, x):
        return x.v - 1

    def reset(self, x):
        return {"v": x.v - 1.5}

    def on_spike(self, x, w):
        growth = torch.tanh(w) ** 2 + nn.functional.softplus(x.v).clamp(max=1) * (w > 0)
        gain = torch.where(self.doubled, 2, 1) * self.count / 3
        return {"v": x.v + w, "leak": x.leak + 0.005 * gain * growth}


def test_gradients_pass_through_spikes_that_an_arrival_forces():
    check_gradients(Plastic(), 0.7)


def test_an_arrival_computes_what_pytorch_does():
    neuron, weight = Plastic(), doubles([[0.4, 0.9, -0.3]] + [[0.0] * 3] * 3)
    run = events.simulate(
        neuron, (doubles([[0]]), torch.tensor([[0]])), weight, None, 0, sample_at=[0]
    )
    expected = neuron.on_spike(SimpleNamespace(v=doubles(0.0), leak=doubles(0.05)), weight[0])
    torch.testing.assert_close({name: x[0, 0] for name, x in run.samples.items()}, expected)


def test_qif_fires_with_its_known_period():
    current = doubles(1.25, grad=True)
    run = alone(events.QIF(current=current), 200)
    root = (current - 0.25).sqrt()
    period = 10 / root * (torch.atan(9.5 / root) + torch.atan(0.5 / root))
    expected = period * torch.arange(1, int(200 / period.item()) + 1)
    torch.testing.assert_close(run.times[0], expected, rtol=1e-7, atol=0)
    gradients = [torch.autograd.grad(times.sum(), current) for times in (run.times, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=0)


@pytest.mark.parametrize("when", [30.0, 300.0, 1e12])
def test_the_solver_differentiates_a_neuron_at_rest(when):
    """The state allows steps of any length here, but its gradient does not."""
    current = doubles(0.0, grad=True)
    alone(events.QIF(current=current), 1e12, sample_at=[when]).samples["v"].sum().backward()
    assert current.grad.item() == pytest.approx(1 - math.exp(-when / 10), rel=1e-6)


def test_the_solver_differentiates_a_long_silence():
    current = doubles(0.1, grad=True)
    alone(events.QIF(current=current), 1e5, sample_at=[1e5]).samples["v"].sum().backward()
    assert current.grad.item() == pytest.approx(1 / math.sqrt(1 - 4 * 0.1), rel=1e-6)


@pytest.mark.parametrize("tau_s", [5.0, 20.0, 1e-4])
def test_samples_follow_the_closed_form(tau_s):
    at = doubles([70.0, 0.0, 0.01, 3.0])
    run = one_synapse(events.LIF(tau_s=tau_s), doubles(1.0), sample_at=at)
    slow, fast = torch.exp(-at / 20), torch.exp(-at / tau_s)
    expected = at / 20 * slow if tau_s == 20 else tau_s / (20 - tau_s) * (slow - fast)
    torch.testing.assert_close(run.samples["v"][0, :, 0], expected, rtol=1e-10, atol=0)
    torch.testing.assert_close(run.samples["i"][0, :, 0], fast, rtol=0, atol=1e-14)


@pytest.mark.parametrize(("excess", "spikes"), [(1e-12, 1), (-1e-12, 0)])
def test_the_briefest_crossing_is_found(excess, spikes):
    """With equal time constants, v peaks at w / e at time tau."""
    run = one_synapse(events.LIF(tau_s=20.0), doubles(math.e * (1 + excess)))
    assert run.times[0].tolist() == pytest.approx([20.0] * spikes, abs=1e-4)


def test_a_graze_has_a_finite_gradient():
    for ulps in range(-4, 12):
        weight = doubles(math.e + ulps * math.ulp(math.e), grad=True)
        run = one_synapse(events.LIF(tau_s=20.0), weight)
        run.times.sum().backward()
        assert run.times.numel() <= 1
        assert weight.grad.isfinite()


def test_the_solver_finds_a_crossing_inside_a_step():
    at = torch.linspace(0, 30, 3001)
    peak = one_synapse(events.QIF(), doubles(1.0), sample_at=at).samples["v"].max().item()
    for margin, spikes in ((-1e-6, 1), (1e-6, 0)):
        assert one_synapse(events.QIF(v_peak=peak + margin), doubles(1.0)).times.numel() == spikes


def test_a_refractory_neuron_is_held_and_silent():
    run = one_synapse(events.LIF(), doubles(500.0), refractory=2.0, sample_at=[1.0])
    assert run.times.numel() > 5
    assert run.times.diff().min() > 2
    assert run.samples["v"].item() == 0
    assert run.samples["i"].item() == pytest.approx(500 * math.exp(-1 / 5))


def test_a_refractory_period_of_zero_changes_nothing():
    runs = [one_synapse(events.LIF(), doubles(50.0), refractory=period) for period in (0, None)]
    torch.testing.assert_close(runs[0].times, runs[1].times, rtol=0, atol=1e-11)


@pytest.mark.parametrize("layout", ["mask", "coo", "csr", "coo with dense delays"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_leaving_synapses_out_equals_zeroing_them(layout):
    times, sources, weight, delay = small_network(8, neurons=6)
    mask = torch.rand(weight.shape) < 0.6
    leaves = weight.requires_grad_(), delay.requires_grad_()
    dense = events.simulate(events.LIF(), (times, sources), weight * mask, delay, 40)
    if layout != "mask":
        weight = torch.sparse_coo_tensor(mask.nonzero().T, weight[mask], mask.shape)
    if layout in ("coo", "csr"):
        delay = torch.sparse_coo_tensor(mask.nonzero().T, delay[mask], mask.shape)
    if layout == "csr":
        weight, delay = weight.to_sparse_csr(), delay.to_sparse_csr()
    options = {"mask": mask} if layout == "mask" else {}
    sparse = events.simulate(events.LIF(), (times, sources), weight, delay, 40, **options)

    assert 0 < sparse._arrivals < dense._arrivals
    torch.testing.assert_close(sparse.times, dense.times)
    losses = [run.times[run.neurons >= 0].sum() for run in (sparse, dense)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_rows_depend_on_neither_threads_nor_order_nor_padding():
    times, sources, weight, delay = small_network(8, rows=7)
    times[2, 1:], sources[2, 1:] = math.inf, -1
    weight.requires_grad_()
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        batch = events.simulate(events.LIF(), (times, sources), weight, delay, 40)
        (expected,) = torch.autograd.grad(batch.times[batch.neurons >= 0].sum(), weight)
    finally:
        torch.set_num_threads(threads)
    for row in range(7):
        real = times[row].isfinite()
        inputs = times[row, real].flip(0)[None], sources[row, real].flip(0)[None]
        run = events.simulate(events.LIF(), inputs, weight, delay, 40)
        count = run.times.numel()
        assert torch.equal(batch.times[row, :count], run.times[0])
        assert batch.times[row, count:].isposinf().all()
        assert (batch.neurons[row, count:] == -1).all()
        run.times.sum().backward()
    torch.testing.assert_close(weight.grad, expected)


def test_memory_does_not_grow_with_simulated_time():
    for neuron, t_end in ((events.LIF(), 1e12), (events.QIF(), 1e5)):
        short, long = (one_synapse(neuron, doubles(20.0, grad=True), t) for t in (100, t_end))
        assert long._tape_bytes == short._tape_bytes
        torch.testing.assert_close(long.times, short.times, rtol=1e-6, atol=0)
