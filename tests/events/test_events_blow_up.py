"""States that blow up in finite time, and reach their threshold faster than the clock can tell."""

import math

import pytest
import torch

from event_networks import TIGHT, alone, check_gradients, doubles, one_synapse
from loopfuse import events


def assert_same_with_gradients(found, expected, leaves, rtol=1e-6):
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0)
    gradients = (torch.autograd.grad(x.sum(), leaves, retain_graph=True) for x in (found, expected))
    torch.testing.assert_close(*gradients, rtol=10 * rtol, atol=1e-12)


# From SciPy's DOP853 at rtol=1e-13, with v in the place of time along each upstroke. The gradients
# of the times' sum, for the weight, v_onset and sharpness, are its central differences.
SHARP = [6.952185583, 16.18253009, 28.574226426, 43.375819143], [-0.79704926, 8.4364154, 19.407009]
SHARPER = [6.176092567, 13.943514686, 24.638695345, 37.62257814], [-0.76351712, 7.628918, 47.572703]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), (TIGHT, 1e-6)])
@pytest.mark.parametrize(
    ("sharpness", "v_peak", "expected"), [(0.5, 40, SHARP), (0.5, 1e4, SHARP), (0.01, 30, SHARPER)]
)
def test_adex_with_a_sharp_onset_agrees_with_scipy(sharpness, v_peak, expected, options, tolerance):
    leaves = weight, v_onset, sharpness = [doubles(x, grad=True) for x in (20, 20, sharpness)]
    neuron = events.AdEx(v_onset=v_onset, sharpness=sharpness, current=35.0, v_peak=v_peak)
    run = one_synapse(neuron, weight, 50, at=3.0, **options)
    assert run.times[0].tolist() == pytest.approx(expected[0], rel=0, abs=tolerance / 100)
    gradients = torch.stack(torch.autograd.grad(run.times.sum(), leaves))
    assert gradients.tolist() == pytest.approx(expected[1], rel=tolerance)


@pytest.mark.parametrize("sharpness", [0.5, pytest.param(0.02, marks=pytest.mark.large)])
def test_a_sharp_network_matches_finite_differences(sharpness):
    check_gradients(events.AdEx(sharpness=sharpness, v_peak=40.0), 50, **TIGHT)


@pytest.mark.parametrize(("v_peak", "v_reset"), [(1e20, 0), (1e20, -1e20), (1e200, -3)])
def test_qif_keeps_its_period_with_any_peak(v_peak, v_reset):
    current, v_reset = doubles(1.25, grad=True), doubles(v_reset, grad=True)
    run = alone(events.QIF(current=current, v_peak=v_peak, v_reset=v_reset), 100)
    root = (current - 0.25).sqrt()
    first, period = (10 / root * (math.pi / 2 - torch.atan((v - 0.5) / root)) for v in (0, v_reset))
    expected = first + period * torch.arange(1 + int((100 - first.item()) / period.item()))
    assert_same_with_gradients(run.times[0], expected, [current, v_reset])


def test_a_long_silence_forgets_an_early_arrival():
    """Beside a silence this long any early motion is fast, but it is no blow-up."""
    weight = doubles(12.0, grad=True)
    run = one_synapse(events.Izhikevich(current=1.0), weight, 1e5, sample_at=[1e5])
    run.samples["v"].sum().backward()
    assert abs(weight.grad) < 1e-100


class Custom(events.Neuron):
    def __init__(self, start, dynamics, threshold, reset):
        super().__init__()
        self.state = {"v": start, "u": 0.0}
        self.dynamics, self.threshold, self.reset = dynamics, threshold, reset

    def on_spike(self, x, w):
        return {"v": x.v + w}


@pytest.mark.parametrize("peak", [1e10, 1e30, 1e120])
def test_a_state_that_follows_the_blow_up_is_integrated_to_its_end(peak):
    """u gains as much from each tenfold rise of v, so firing early would leave it short."""
    leaves = start, gain, peak = [doubles(x, grad=True) for x in (0.5, 0.3, peak)]
    neuron = Custom(
        start,
        lambda x: {"v": x.v**2, "u": gain * x.v},
        lambda x: x.v - peak,
        lambda x: {"v": 0.0},
    )
    run = alone(neuron, 3, sample_at=[3])
    assert_same_with_gradients(run.times[0, 0], 1 / start - 1 / peak, [start])
    assert_same_with_gradients(run.samples["u"][0, 0, 0], gain * torch.log(peak / start), leaves)


def falling(start, peak):
    """v' = -exp(-v) goes from v to minus infinity in the time exp(v). A reset adds `peak`."""
    return Custom(
        start,
        lambda x: {"v": -torch.exp(-x.v)},
        lambda x: torch.asinh(-x.v / peak) - math.asinh(1),
        lambda x: {"v": x.v + peak},
    )


@pytest.mark.parametrize("peak", [60.0, 2000.0])
def test_a_reset_reads_the_state_at_a_curved_threshold(peak):
    start = doubles(0.3, grad=True)
    run = alone(falling(start, doubles(peak)), 4)
    assert_same_with_gradients(run.times[0], start.exp() + torch.arange(3), [start])


@pytest.mark.parametrize("at", [0.0, 0.5])
@pytest.mark.parametrize("kick", [-50.0, -1500.0, -2000.5])
def test_an_arrival_may_land_where_the_rate_is_huge_or_overflows(kick, at):
    leaves = start, weight, at = [doubles(x, grad=True) for x in (0.3, kick, at)]
    run = one_synapse(falling(start, doubles(2000.0)), weight, at.item() + 1.2, at=at, **TIGHT)
    landing = torch.log(start.exp() - at) + weight
    wait = (landing.clamp(max=-2000) + 2000).exp()
    expected = torch.stack([at, at + wait])
    torch.testing.assert_close(run.times[0, :2], expected, rtol=0, atol=1e-6)
    gradients = (torch.autograd.grad(x.sum(), leaves) for x in (run.times[0, :2], expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "dynamics",
    [
        lambda x: {"v": 1 / (1 - x.v)},  # which ends short of the threshold
        lambda x: {"v": torch.exp(x.v), "u": torch.exp(x.v)},  # whose ratio is lost in overflow
    ],
)
def test_a_blow_up_that_cannot_be_followed_raises(dynamics):
    neuron = Custom(0.0, dynamics, lambda x: x.v - 1000, lambda x: {"v": 0.0})
    with pytest.raises(RuntimeError, match="neuron 0 cannot be advanced"):
        alone(neuron, 5)


def test_a_neuron_too_stiff_for_the_clock_raises():
    with pytest.raises(RuntimeError, match="neuron 0 cannot be advanced"):
        one_synapse(events.QIF(tau_m=1e-18), doubles(-1.0), at=1.0)
