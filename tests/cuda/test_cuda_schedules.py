"""Each way to deal work out among a GPU's threads, against eager: on the emulator, or on a GPU."""

import re

import pytest
import torch
import torch.nn.functional as F

import field_workloads as fields
import loopfuse
import workloads as w
from cuda_models import Leaky, Ring
from oracle import assert_fuses, randn

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.usefixtures("device")


def sources(model, *args):
    """Of the forward and the backward kernel, without the headers."""
    (loop,) = loopfuse.explain(loopfuse.compile(model, strict=True), *args).loops
    return [source.partition("// The loop.")[2] for source in (loop.source, loop.backward_source)]


def on_device(model):
    return model.to(torch.get_default_device()).double()


@pytest.mark.parametrize(
    ("model", "shape", "kernel"),
    [
        (Leaky(700), (9, 7, 700), "steps_per_element"),
        (Ring(70), (9, 3, 70), "steps_in_block"),
        (w.GRU(70), (7, 3, 70), "steps_in_block"),  # weights in registers
        (w.LSTM(97), (7, 2, 97), "steps_in_block"),  # and in shared memory, and beyond
        (w.LSTM(211), (4, 19, 211), "steps_in_crew"),
        (w.GRU(211), (4, 2, 211), "steps_in_crew"),
        (w.LayerNormLSTM(280), (3, 1, 280), "steps_in_crew"),
        (w.RateNetwork(401), (3, 2, 401), "steps_in_crew"),
        (Ring(9_000), (4, 2, 9_000), "steps_in_crew"),
    ],
)
@pytest.mark.one_in(3)
def test_one_launch_takes_all_the_steps(model, shape, kernel):
    model, xs = on_device(model), randn(*shape)
    assert_fuses(model, xs, eager_steps=0, calls=1)
    assert all(f"{kernel}(" in source for source in sources(model, xs))


@pytest.mark.parametrize("kind", [w.LSTM, w.GRU])
def test_a_crew_meets_once_a_step(kind):
    for source in sources(on_device(kind(211)), randn(4, 2, 211)):
        assert source.count("crew.wait()") == 1


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (fields.ResonantFilter(), (40, 4)),
        (fields.Catchment(37), (20, 37, 3)),
        (fields.Kalman(5, 3), (7, 4, 3)),
        (fields.ChainCRF(11), (9, 3, 11)),
        (fields.AttentionDecoder(20), (7, 3, 20)),
        (fields.LinearRecurrentUnit(20), (12, 3, 20)),
        (fields.DeltaRule(20), (7, 3, 20)),
        (fields.BatchNormGRU(33), (7, 35, 33)),
        (fields.SparseCircuit(30, 7), (7, 3, 30)),
        (fields.Wave(9), (9, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.one_in(4)
def test_workloads_of_other_fields(model, shape):
    assert_fuses(on_device(model), randn(*shape), calls=1)


def feeding_back(xs, h, function):
    outputs = []
    for x in xs:
        outputs.append(function(h + x))
        h = torch.tanh(h * outputs[-1].sin().mean() + x)
    return torch.stack(outputs)


def longest_turn(function, *shape):
    """Checks the step, and gives the most terms that any one thread has to take in order."""
    args = randn(3, *shape), randn(*shape), function
    assert_fuses(feeding_back, *args, calls=1)
    listing = "".join(sources(feeding_back, *args))
    return max(map(int, re.findall(r"threads of (\d+) terms", listing)))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda h: h.square().mean(), (67, 71)),
        (lambda h: h.amax(), (4099,)),  # a prime, so the runs leave a rest
        (lambda h: h.sum(0), (2053, 3)),
        (lambda h: h.sum((0, 2)), (5, 3, 700)),
        (lambda h: h.mean(0).square().sum() * h.amax(1).mean(), (40, 50)),
    ],
)
@pytest.mark.one_in(3)
def test_long_reductions_are_shared(function, shape):
    assert longest_turn(function, *shape) <= 256


@pytest.mark.parametrize(
    "function",
    [
        lambda h: F.avg_pool2d(h, 3, 1, 1),
        lambda h: F.max_pool2d(h, (3, 2), (2, 3), dilation=(2, 1)),
        lambda h: F.unfold(h, (2, 3), dilation=(3, 2), stride=(2, 1)),
        lambda h: F.conv_transpose2d(h, h.new_ones(2, 1, 3, 4).cumsum(3), stride=(2, 3)),
    ],
)
@pytest.mark.one_in(2)
def test_overlapping_windows_are_gathered(function):
    assert longest_turn(function, 1, 2, 11, 13) <= 64


def targets(*shape):
    """Some are hit many times, and the last never."""
    return (torch.arange(1, torch.Size(shape).numel() + 1) ** 2 % 29).view(shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.new_zeros(3, 31).index_add(1, targets(301), h),
        lambda h: h.new_zeros(31, 3).index_add(0, targets(301), h.T),
        lambda h: h.new_zeros(3, 31).scatter_add(1, targets(3, 301), h),
        lambda h: h.new_zeros(31, 3).scatter_add(0, (h.T > 0) + targets(301, 3), h.T),
        lambda h: h.new_zeros(3, 31).scatter_reduce(1, targets(3, 301), h, "amax"),
        lambda h: h.new_ones(3, 31).scatter_reduce(1, targets(3, 301), h.cos(), "prod"),
        lambda h: h.new_zeros(3, 310).index_copy(1, torch.arange(301) * 7 % 310, h),
        lambda h: h[:, targets(500)],
    ],
)
@pytest.mark.one_in(3)
def test_long_scatters_are_sorted(function):
    assert longest_turn(function, 3, 301) <= 64


def with_a_weight(xs, weight, step):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(step(h + x, weight) / 8)
    return h


@pytest.mark.parametrize(
    "step",
    [
        lambda h, weight: h @ weight,
        lambda h, weight: weight @ h,
        lambda h, weight: h.mT @ weight.T + weight,
        lambda h, weight: h @ weight.expand(3, 5, 5).cumsum(0),
    ],
)
def test_a_weights_gradient_from_operands_of_any_layout(step):
    assert_fuses(with_a_weight, randn(6, 4, 3, 5, 5), randn(5, 5), step, calls=1)
