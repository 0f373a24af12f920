"""Neurons as people write them: with timers, corners, Python floats and subclasses."""

import copy
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import loopfuse
from event_networks import TIGHT, alone, check_gradients, doubles, one_synapse, small_network
from loopfuse import events


class Plain(events.Neuron):
    state = {"v": 0.0, "i": 0.0}

    def __init__(self, tau=20.0, level=0.4):
        super().__init__()
        self.tau = tau
        self.level = nn.Parameter(doubles(level))

    def dynamics(self, x):
        return {"v": (x.i - x.v) / self.tau, "i": -x.i / 5}

    def threshold(self, x):
        return x.v - 1

    def reset(self, x):
        return {"v": 0.0}

    def on_spike(self, x, w):
        return {"i": x.i + w}


def simulate(neuron, **options):
    times, sources, weight, delay = small_network(12)
    return events.simulate(neuron, (times, sources), weight, delay, 40, **options)


class Timed(Plain):
    """A refractory period by hand: the rates jump when the timer runs out."""

    state = {"v": 0.0, "i": 0.0, "timer": -0.5}

    def dynamics(self, x):
        rates = super().dynamics(x)
        waiting = x.timer > 0
        return {**rates, "v": torch.where(waiting, 0, rates["v"]), "timer": -waiting.double()}

    def reset(self, x):
        return {"v": 0.0, "timer": self.level}


class Gated(Timed):
    """Here the threshold jumps instead."""

    def dynamics(self, x):
        return {**Plain.dynamics(self, x), "timer": -1}

    def threshold(self, x):
        return torch.where(x.timer <= 0, x.v - 1, -1)


class Reordered(Plain):
    """Its first state is not the one to hold."""

    state = {"i": 0.0, "v": 0.0}


def test_a_timer_equals_the_refractory_period():
    neuron = Timed(level=3.0)
    runs = simulate(neuron), simulate(Reordered(), refractory=neuron.level)
    torch.testing.assert_close(runs[0].times, runs[1].times, rtol=0, atol=1e-11)
    gradients = [torch.autograd.grad(r.times[r.neurons >= 0].sum(), neuron.level) for r in runs]
    assert gradients[0][0] > 1
    torch.testing.assert_close(*gradients)


def test_gradients_pass_through_a_threshold_that_jumps():
    check_gradients(Gated(level=3.0), 12)


class Driven(Plain):
    state = {"v": 0.0, "i": 0.0, "t": 0.0}

    def __init__(self, drive):
        super().__init__()
        self.drive = drive

    def dynamics(self, x):
        return {"v": (x.i - x.v + self.drive(x, self.level)) / 20, "i": -x.i / 5, "t": 1}


def jumps(x, level):
    pulses = 2 * ((x.t - 15) % (23 * level) < 4) + x.t // (30 * level) / 4
    return pulses + torch.sign(x.i - level) + (x.v - level).relu() ** 4.5


def corners(x, level):
    folded = (x.v - level).abs() + torch.maximum(x.i, 3 * level) - torch.minimum(x.v, x.i / 7)
    return folded.clamp(max=3) / 3 + (x.v - 2 * level).relu() + (x.t * level / 3.3).floor() / 9


@pytest.mark.parametrize("drive", [jumps, corners])
def test_gradients_pass_through_jumps_and_corners(drive):
    check_gradients(Driven(drive), 6, **TIGHT)


def test_jumps_and_corners_compute_what_pytorch_does():
    class Integral(Plain):
        state = {"v": 0.0, "t": -3.0}

        def dynamics(self, x):
            steps = x.t.round() + x.t.ceil() + torch.fmod(x.t, -1.25) + x.t % 2 + x.t // 0.75
            return {"v": steps + x.t.abs() + torch.maximum(x.t, -x.t / 2), "t": 1}

        def threshold(self, x):
            return -1

        def on_spike(self, x, w):
            return {}

    neuron = Integral()
    found = alone(neuron, 7, sample_at=[1, 2, 3, 4, 5, 6, 7]).samples["v"].flatten()
    # The rate is linear within each of these cells, so the midpoint rule is exact.
    midpoints = torch.arange(28, dtype=torch.float64) / 4 - 2.875
    rates = neuron.dynamics(SimpleNamespace(t=midpoints))["v"]
    torch.testing.assert_close(found, rates.cumsum(0)[3::4] / 4, rtol=0, atol=1e-12)


def test_a_state_that_slides_along_a_jump_raises():
    class Slides(Plain):
        def dynamics(self, x):
            return {"v": torch.where(x.v < 0.5, 1, -1)}

    with pytest.raises(RuntimeError, match=r"changed branch.*neuron 0"):
        alone(Slides(), 10, max_spikes=5)


def test_a_timer_that_must_equal_zero_is_refused():
    class Exact(Timed):
        def threshold(self, x):
            return torch.where(x.timer == 0, x.v - 1, -1)

    with pytest.raises(loopfuse.CaptureError, match="`timer` changes continuously"):
        simulate(Exact())


def test_states_may_run_along_a_corner():
    class Twins(Plain):
        state = {"v": 0.0, "i": 0.0, "j": 0.0}

        def dynamics(self, x):
            return {"v": (torch.maximum(x.i, x.j) - x.v) / 20, "i": -x.i / 5, "j": -x.j / 5}

        def on_spike(self, x, w):
            return {"i": x.i + w, "j": x.j + w}

    torch.testing.assert_close(simulate(Twins()).times, simulate(events.LIF()).times)


def test_states_may_decay_to_a_corner():
    class Rectified(Plain):
        def dynamics(self, x):
            rate = nn.functional.elu(x.i) - nn.functional.leaky_relu(x.v, 0.5)
            return {"v": rate / 20, "i": -x.i / 5}

    times, sources, weight, delay = small_network(8)
    short, long = (
        events.simulate(Rectified(), (times, sources), weight, delay, t_end) for t_end in (100, 1e4)
    )
    torch.testing.assert_close(long.times, short.times, rtol=1e-6, atol=0)


def test_detached_parameters_and_ranges_are_constants():
    class Fixed(Plain):
        def threshold(self, x):
            return x.v - self.level.exp().detach() * torch.linspace(1, 2, 3)

    neuron = Fixed()
    run = simulate(neuron)
    levels = math.exp(0.4) * doubles([1.0, 1.5, 2.0])
    torch.testing.assert_close(run.times, simulate(events.LIF(v_threshold=levels)).times)
    assert torch.autograd.grad(run.times[0, 0], neuron.level) == (0,)


def test_a_float_that_changes_stops_compiling():
    class Annealed(Plain):
        def reset(self, x):
            return {"v": -1 / self.tau}

    def kernels():
        return loopfuse.stats().compiles + loopfuse.stats().cache_hits

    for tau in (20.0, 19.0):
        simulate(Annealed(tau))
    simulate(events.LIF())
    before = kernels()
    for tau in (18.1, 20.0):
        expected = simulate(events.LIF(tau_m=tau, v_reset=-1 / tau)).times
        torch.testing.assert_close(simulate(Annealed(tau)).times, expected, rtol=0, atol=1e-12)
    assert kernels() == before


def test_a_subclass_or_one_neuron_may_change_the_initial_state():
    class Charged(events.LIF):
        state = {"v": 0.5, "i": 0.0}

    edited = events.LIF()
    edited.state["v"] = 0.25
    neurons = Charged(), edited, events.LIF()
    starts = [simulate(n, sample_at=[0]).samples["v"][0, 0, 0].item() for n in neurons]
    assert starts == [0.5, 0.25, 0]


def test_a_neuron_survives_pickling_copying_and_its_state_dict():
    neuron = events.LIF(tau_m=nn.Parameter(doubles([20.0, 18.0, 16.0])), tau_s=4.0)
    loaded = events.LIF(tau_m=nn.Parameter(doubles([1.0, 1.0, 1.0])))
    loaded.load_state_dict(neuron.state_dict())
    for twin in (loaded, copy.deepcopy(neuron), pickle.loads(pickle.dumps(neuron))):
        assert torch.equal(simulate(twin).times, simulate(neuron).times)


@pytest.mark.parametrize("sample_at", [torch.linspace(0, 0.3, 2), np.linspace(0, 0.3, 2)])
def test_samples_may_end_at_a_rounded_t_end(sample_at):
    run = one_synapse(events.LIF(), doubles(1.0), 0.3, sample_at=sample_at)
    assert run.samples["i"].flatten().tolist() == pytest.approx([1, math.exp(-0.06)], rel=1e-12)
