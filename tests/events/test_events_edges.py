"""The event engine's conventions, and its errors."""

import math
import os
import signal
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import loopfuse
from loopfuse import events


class Kicked(events.Neuron):
    """An arrival moves v at once."""

    state = {"v": 0.0}

    def dynamics(self, x):
        return {"v": -x.v / 10}

    def threshold(self, x):
        return x.v - 1

    def reset(self, x):
        return {"v": 0.0}

    def on_spike(self, x, w):
        return {"v": x.v + w}


def simulate(neuron, weight, times=(1.0,), sources=(0,), delay=None, t_end=50, **options):
    inputs = torch.tensor([times]), torch.tensor([sources], dtype=torch.long)
    return events.simulate(neuron, inputs, torch.as_tensor(weight), delay, t_end, **options)


@pytest.mark.parametrize("sources", [(0, 1), (1, 0)])
def test_simultaneous_arrivals_all_count_before_the_threshold_does(sources):
    assert simulate(Kicked(), [[2.0], [-1.5], [0.0]], (1.0, 1.0), sources).times.numel() == 0
    assert simulate(Kicked(), [[0.6], [0.6], [0.0]], (1.0, 1.0), sources).times.tolist() == [[1.0]]


@pytest.mark.parametrize("cause", [0, 1])
def test_of_simultaneous_arrivals_the_one_that_forces_a_spike_sets_its_time(cause):
    times, weight = torch.ones(1, 2, requires_grad=True), torch.zeros(3, 1)
    weight[cause] = 2
    events.simulate(Kicked(), (times, torch.tensor([[0, 1]])), weight, None, 5).times.backward()
    assert times.grad[0].tolist() == [cause == 0, cause == 1]


@pytest.mark.parametrize("neuron", [Kicked, events.LIF])
def test_neurons_that_cross_together_all_fire_in_index_order(neuron):
    run = simulate(neuron(), [[8.0, 8.0], [0.0, -50.0], [-50.0, 0.0]])
    assert run.neurons.tolist() == [[0, 1]]
    assert run.times[0, 0] == run.times[0, 1]


def test_a_chain_without_delays_fires_in_causal_order():
    run = simulate(Kicked(), [[0.0, 2.0], [0.0, 0.0], [2.0, 0.0]], sample_at=[1.0], t_end=1)
    assert run.neurons.tolist() == [[1, 0]]
    assert run.times.tolist() == [[1.0, 1.0]]
    assert run.samples["v"].tolist() == [[[0.0, 0.0]]]


def test_a_cycle_without_delays_is_the_limit_of_short_delays():
    weight = [[9.0, 7.0], [0.5, 2.0], [2.0, -1.0]]
    none, short = (simulate(events.LIF(), weight, delay=delay) for delay in (None, 1e-9))
    assert none.times.numel() > 2
    torch.testing.assert_close(none.times, short.times)


def test_runaway_firing_raises_and_names_the_neuron():
    weight = [[0.0, 2.0], [0.0, 0.0], [0.0, 2.0]]
    with pytest.raises(RuntimeError, match=r"runaway.*max_spikes=1000000.*neuron 1,"):
        simulate(Kicked(), weight)
    assert simulate(Kicked(), weight, delay=1.0, max_spikes=49).times.tolist() == [[*range(2, 51)]]
    with pytest.raises(RuntimeError, match="max_spikes=48"):
        simulate(Kicked(), weight, delay=1.0, max_spikes=48)


def test_chattering_switches_raise():
    class Chatters(Kicked):
        def switches(self, x):
            return [(x.v - 0.5, {"v": 0.1}), (0.2 - x.v, {"v": 0.6})]

    with pytest.raises(RuntimeError, match=r"runaway.*neuron 0"):
        simulate(Chatters(), [[0.7], [0.0]], max_spikes=100)


def test_a_neuron_that_starts_above_threshold_must_first_fall_below_it():
    neuron = Kicked()
    neuron.state = {"v": 2.0}
    assert simulate(neuron, [[1.0], [0.0]], (1.0, 30.0), (0, 0)).times.tolist() == [[30.0]]


def test_silent_neurons_have_an_infinite_first_spike_and_no_gradient():
    weight = torch.tensor([[30.0, 1.0], [0.0, 0.0], [0.0, 0.0]], requires_grad=True)
    run = simulate(events.LIF(), weight)
    first = run.first_spikes()
    assert first.dtype == torch.float32
    assert first.tolist() == [[run.times[0, 0].item(), math.inf]]
    first.sum().backward()
    assert weight.grad[0, 0] < 0
    assert weight.grad.count_nonzero() == 1


@pytest.mark.parametrize("rows", [0, 2])
def test_no_input_at_all(rows):
    weight = torch.ones(4, 3, requires_grad=True)
    inputs = torch.zeros(rows, 0), torch.zeros(rows, 0, dtype=torch.long)
    run = events.simulate(events.LIF(), inputs, weight, None, 10, sample_at=[5.0])
    assert run.times.shape == run.neurons.shape == (rows, 0)
    assert torch.equal(run.first_spikes(), torch.full((rows, 3), math.inf))
    assert torch.equal(run.samples["v"], torch.zeros(rows, 1, 3))
    run.first_spikes().clamp(max=10).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(("neuron", "name"), [(events.LIF, "v_threshold"), (events.QIF, "v_peak")])
def test_an_infinite_threshold_makes_a_readout(neuron, name):
    runs = [
        simulate(neuron(**{name: level}), [[1.0], [0.0]], sample_at=[9.0])
        for level in (math.inf, 5.0)
    ]
    torch.testing.assert_close(runs[0].samples, runs[1].samples)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        simulate(events.LIF(), forward_ad.make_dual(torch.ones(2, 1), torch.ones(2, 1)))


def test_function_transforms_are_refused():
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda weight: simulate(Kicked(), weight).times.sum())(torch.ones(2, 1))


def test_a_zero_weight_is_a_synapse():
    weight = torch.zeros(2, 1, requires_grad=True)
    simulate(Kicked(), weight, sample_at=[11.0]).samples["v"].sum().backward()
    assert weight.grad[0, 0].item() == pytest.approx(math.exp(-1))


def test_a_changed_neuron_is_followed_without_compiling_for_new_tensors():
    neuron = events.LIF()
    before = simulate(neuron, [[9.0], [0.0]]).times[0, 0]
    compiles = loopfuse.stats().compiles
    neuron.tau_m = nn.Parameter(torch.tensor(10.0, dtype=torch.float64))
    with torch.inference_mode():
        assert simulate(neuron, [[9.0], [0.0]]).times[0, 0] < before
    assert loopfuse.stats().compiles == compiles


def test_backward_frees_the_tape_and_has_no_derivative():
    weight = torch.tensor([[9.0], [0.0]], requires_grad=True)
    loss = simulate(events.LIF(), weight).times.sum()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, weight, create_graph=True)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], first)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"delay": torch.tensor([[1.0], [-1.0]])}, r"negative.*delay\[1, 0\]"),
        ({"delay": -1e-9}, "is -1e-09"),
        ({"delay": math.nan}, r"NaN.*delay\[0, 0\]"),
        ({"delay": torch.ones(1, 2)}, "shape of weight"),
        ({"delay": torch.tensor([[1.0], [0.0]]).to_sparse()}, "one entry for each synapse"),
        ({"weight": [[math.nan], [0.0]]}, r"finite.*weight\[0, 0\]"),
        ({"weight": [[1.0, 1.0]]}, r"\(inputs \+ neurons, neurons\)"),
        ({"weight": torch.ones(2, 1, device="meta")}, "runs on the CPU"),
        ({"times": (math.nan,)}, r"NaN.*times\[0, 0\]"),
        ({"times": (-1.0,)}, "negative"),
        ({"times": (1.0, 2.0)}, r"\(batch, n\)"),
        ({"sources": (1,)}, "unknown source"),
        ({"sources": (-1,)}, "unknown source"),
        ({"mask": torch.ones(2, 1)}, "bool"),
        ({"t_end": math.inf}, "t_end"),
        ({"sample_at": [51.0]}, "between 0 and t_end"),
        ({"refractory": -1.0}, "refractory"),
        ({"rtol": 0}, "rtol"),
        ({"neuron": events.LIF(tau_m=math.nan)}, "LIF.tau_m holds NaN"),
        ({"neuron": events.LIF(tau_s=torch.ones(3))}, "LIF.tau_s must be a scalar or"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        simulate(**{"neuron": events.LIF(), "weight": [[9.0], [0.0]], **changes})


@pytest.mark.parametrize(
    "neuron",
    [events.LIF(tau_m=0.0), events.LIF(tau_s=-0.01, v_threshold=-1.0), events.QIF(v_peak=math.inf)],
)
def test_a_state_that_diverges_raises(neuron):
    with pytest.raises(RuntimeError, match="neuron 0 cannot be advanced"):
        simulate(neuron, [[9.0], [0.0]])


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v * 2


GAINS = torch.ones(2)


@pytest.mark.parametrize(
    ("dynamics", "error", "message"),
    [
        (lambda x: {"u": x.v}, ValueError, "sets 'u'"),
        (lambda x: x.v, TypeError, "must give a dict"),
        (lambda x: {"v": x.v if x.v > 0 else 0}, loopfuse.CaptureError, r"edges.py:\d+.*where"),
        (lambda x: {"v": (GAINS * x.v).mean()}, loopfuse.CaptureError, "only its own values"),
        (lambda x: {"v": x.v - x.v.mean()}, loopfuse.CaptureError, "only its own values"),
        (lambda x: {"v": GAINS[:, None] * x.v}, loopfuse.CaptureError, "one element per neuron"),
        (lambda x: {"v": torch.randn_like(x.v)}, loopfuse.CaptureError, "random"),
        (lambda x: {"v": x.v.detach()}, loopfuse.CaptureError, "detached"),
        (lambda x: {"v": x.v.mul_(2)}, loopfuse.CaptureError, "in place"),
        (lambda x: {"v": Surrogate.apply(x.v)}, loopfuse.CaptureError, "autograd.Function"),
    ],
)
def test_bad_neurons(dynamics, error, message):
    neuron = Kicked()
    neuron.dynamics = dynamics
    with pytest.raises(error, match=message):
        simulate(neuron, torch.ones(3, 2))


def test_ctrl_c_stops_a_run():
    """Only the last row has work, so the calling thread may have none left.

    Left alone, the run ends in a RuntimeError at its budget.
    """
    inputs = torch.tensor([[math.inf], [0.0]]), torch.zeros(2, 1, dtype=torch.long)
    weight = torch.cat([torch.full((1, 300), 2.0), 2 * torch.eye(300)])
    events.simulate(Kicked(), inputs, weight, 1.0, 2)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            events.simulate(Kicked(), inputs, weight, 1.0, 1e5, max_spikes=10**7)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
