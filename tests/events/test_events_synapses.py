"""Synapses that carry several numbers, and complex weights, parameters and states."""

import cmath
from types import SimpleNamespace

import pytest
import torch

import loopfuse
from event_networks import alone, assert_matches_differences, doubles, small_network
from loopfuse import events


class Ringing(events.Neuron):
    """Resonate-and-fire, with a complex state."""

    state = {"z": 0j}

    def __init__(self, kick=lambda w: w, level=1.0):
        super().__init__()
        self.kick, self.level = kick, doubles(level)
        self.pole = torch.complex(doubles([-0.1, -0.05, -0.2]), doubles([0.5, 0.7, 0.9]))

    def dynamics(self, x):
        return {"z": self.pole * x.z}

    def threshold(self, x):
        return x.z.imag - self.level

    def reset(self, x):
        return {"z": 0.3}

    def on_spike(self, x, w):
        return {"z": x.z + self.kick(w)}


class RealRinging(Ringing):
    """The same in real numbers, with a gain and a phase at each synapse."""

    state = {"a": 0.0, "b": 0.0}

    def dynamics(self, x):
        damping, frequency = self.pole.real, self.pole.imag
        return {"a": damping * x.a - frequency * x.b, "b": frequency * x.a + damping * x.b}

    def threshold(self, x):
        return x.b - self.level

    def reset(self, x):
        return {"a": 0.3, "b": 0.0}

    def on_spike(self, x, w):
        gain, phase = w.unbind(-1)
        return {"a": x.a + gain * phase.cos(), "b": x.b + gain * w[..., 1].sin()}


def network():
    times, sources, gain, delay = small_network(1.2)
    phase = torch.randn_like(gain)
    return (times, sources), gain.requires_grad_(), phase.requires_grad_(), delay.requires_grad_()


def test_complex_samples_and_gradients_follow_the_closed_form():
    (times, sources), gain, phase, delay = network()
    weight = (gain * torch.exp(1j * phase)).detach().requires_grad_()
    neuron = Ringing(level=torch.inf)
    start = neuron.state["z"] = torch.randn(2, 3, dtype=torch.complex128)
    leaves = [leaf.requires_grad_() for leaf in (times, weight, delay, neuron.pole, start)]
    run = events.simulate(neuron, (times, sources), weight, delay, 30, sample_at=[30])

    ages = 30 - times[..., None] - delay[sources]
    kicks = weight[sources] * torch.exp(neuron.pole * ages)
    results = run.samples["z"][:, 0], start * torch.exp(neuron.pole * 30) + kicks.sum(dim=1)
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)
    gradients = (torch.autograd.grad((z.real + z.imag**2).sum(), leaves) for z in results)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


def test_spike_times_have_gradients_for_each_number():
    inputs, gain, phase, delay = network()

    def run():
        weight = torch.stack([gain, phase], dim=-1)
        return events.simulate(RealRinging(), inputs, weight, delay, 40, sample_at=[25])

    assert_matches_differences(run, [gain, phase, delay])


@pytest.mark.parametrize("form", ["complex", "mask", "sparse", "sparse complex", "complex pairs"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_forms_of_a_weight_agree(form):
    inputs, gain, phase, delay = network()
    mask = torch.rand(gain.shape) < 0.8
    pairs = torch.stack([gain * mask, phase], dim=-1)
    turned = gain * mask * torch.exp(1j * phase)
    dense = events.simulate(RealRinging(), inputs, pairs, delay, 40)

    def sparse(weight):
        return torch.sparse_coo_tensor(mask.nonzero().T, weight[mask], weight.shape)

    neuron, weight = {
        "complex": (Ringing(), turned.conj().resolve_conj().conj()),
        "mask": (RealRinging(), torch.stack([gain, phase], dim=-1)),
        "sparse": (RealRinging(), sparse(pairs)),
        "sparse complex": (Ringing(), sparse(turned)),
        "complex pairs": (
            Ringing(lambda w: w.sum(-1) + w.T[1]),
            torch.stack([turned + 2j, torch.full_like(turned, -1j)], dim=-1),
        ),
    }[form]
    run = events.simulate(neuron, inputs, weight, delay, 40, mask=mask if form == "mask" else None)

    assert (dense.neurons >= 0).sum() > 4
    torch.testing.assert_close(run.times, dense.times, rtol=0, atol=1e-10)
    losses = [each.times[each.neurons >= 0].sum() for each in (run, dense)]
    gradients = (torch.autograd.grad(x, (gain, phase, delay), retain_graph=True) for x in losses)
    torch.testing.assert_close(*gradients)


def test_an_arrival_may_reduce_its_numbers():
    class Mixes(events.LIF):
        def on_spike(self, x, w):
            return {"i": x.i + (w.softmax(-1) * w.flip(-1)).mean(-1) + w[:, 1:].amax(-1)}

    weight = torch.randn(4, 3, 3, dtype=torch.float64, requires_grad=True)
    inputs = doubles([[0]]), torch.tensor([[0]])
    found = events.simulate(Mixes(), inputs, weight, None, 0, sample_at=[0]).samples["i"][0, 0]
    expected = Mixes().on_spike(SimpleNamespace(i=0), weight[0])["i"]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(i.sum(), weight) for i in (found, expected)))


def test_a_complex_number_that_changes_stops_compiling():
    def kernels():
        return loopfuse.stats().compiles + loopfuse.stats().cache_hits

    counts, neuron = [], Ringing()
    neuron.state["z"] = 0.5 + 0j
    for pole in (-0.1 + 0.5j, -0.2 + 0.6j, -0.3 + 0.7j):
        neuron.pole = pole
        found = alone(neuron, 2, sample_at=[2]).samples["z"].item()
        assert found == pytest.approx(0.5 * cmath.exp(2 * pole), rel=1e-12)
        counts.append(kernels())
    assert counts[2] == counts[1]


def test_a_refractory_period_holds_both_parts_of_a_complex_state():
    weight = torch.zeros(4, 3, dtype=torch.complex64)
    weight[0] = 2j
    inputs = torch.tensor([[1.0, 2.0]]), torch.tensor([[0, 0]])
    run = events.simulate(Ringing(), inputs, weight, None, 5, sample_at=[3], refractory=4)
    assert run.times.tolist() == [[1.0] * 3]
    torch.testing.assert_close(run.samples["z"], torch.full((1, 1, 3), 0.3 + 0j))


@pytest.mark.parametrize("numbers", [1, 2, 3])
@pytest.mark.parametrize("kick", [lambda w: w[0, 0], lambda w: w.sum(0).sum(), lambda w: w])
def test_a_synapses_numbers_are_not_taken_for_neurons(kick, numbers):
    inputs = torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.long)
    with pytest.raises(loopfuse.CaptureError, match=r"own values|per neuron|w\[\.\.\., 0\]"):
        events.simulate(Ringing(kick), inputs, torch.ones(4, 3, numbers), None, 5)


@pytest.mark.parametrize(
    ("weight", "delay", "error", "message"),
    [
        ((torch.ones(4, 3), torch.ones(4, 3)), None, TypeError, r"torch\.stack"),
        (torch.ones(4, 3, 0), None, ValueError, r"neurons, numbers\)"),
        (torch.ones(4, 3, 2), torch.ones(4, 3, 2), ValueError, "first two axes"),
        (torch.ones(4, 3, 2).to_sparse(), None, ValueError, "first two axes"),
        (torch.ones(4, 3), 1j, TypeError, "delay must be real"),
        (torch.ones(4, 3) * 1j, None, TypeError, "complex value for the real state 'v'"),
    ],
)
def test_bad_weights(weight, delay, error, message):
    class Kicked(events.LIF):
        def on_spike(self, x, w):
            return {"v": x.v + w}

    inputs = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.long)
    with pytest.raises(error, match=message):
        events.simulate(Kicked(), inputs, weight, delay, 5)


def test_each_number_must_be_finite():
    inputs, gain, phase, delay = network()
    weight = torch.stack([gain, phase], dim=-1)
    weight[2, 1, 1] = torch.nan
    with pytest.raises(ValueError, match=r"finite.*weight\[2, 1\]"):
        events.simulate(RealRinging(), inputs, weight, delay, 5)
