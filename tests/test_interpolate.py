"""`loopfuse.interpolate`, against SciPy."""

import pickle

import pytest
import torch
from scipy.interpolate import CubicSpline, interp1d

import loopfuse
from oracle import assert_fuses, assert_same, mostly_large, randn

KINDS = ["linear", "cubic", "previous"]


def uneven(count):
    return (1.05 + torch.arange(count).double().mul(2.3).sin()).cumsum(0)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 37])
@pytest.mark.parametrize("kind", KINDS)
def test_values(kind, count):
    times, values = uneven(count), randn(count, 2, 3, grad=False)
    queries = torch.cat([torch.linspace(-1, times[-1] + 1, 90).double(), times]).view(-1, 1)
    data = times.numpy(), values.numpy()
    peer = CubicSpline(*data) if kind == "cubic" else interp1d(*data, kind, axis=0)
    expected = torch.tensor(peer(queries.clamp(times[0], times[-1]).numpy()))
    drive = loopfuse.interpolate(times, values, kind)
    assert_same(drive(queries), expected)
    assert_same(drive(queries[40].item()), expected[40, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_gradients(kind):
    def read(times, values, t):
        return loopfuse.interpolate(times, values, kind)(t)

    t = torch.tensor([0.2, 1.5, 3.3, 5.0]).double().requires_grad_()
    torch.autograd.gradcheck(read, (uneven(6).requires_grad_(), randn(6, 2), t))


def test_it_follows_its_values_and_pickles():
    values = torch.nn.Parameter(torch.zeros(5))
    drive = loopfuse.interpolate(torch.arange(5), values, "cubic")
    for _ in range(2):
        drive(2.5).backward()
        values.data += 1
    assert [*drive.parameters()] == [values]
    assert pickle.loads(pickle.dumps(drive))(2.5) == 2


@pytest.mark.parametrize("kind", mostly_large(KINDS, ["cubic"]))
def test_it_fuses_in_a_loop(kind):
    def loop(values, h):
        drive = loopfuse.interpolate(uneven(50), values, kind)
        for step in range(40):
            h = torch.tanh(h + drive(step * 1.3) + drive(h.sum() + 9))
        return h

    assert_fuses(loop, randn(50, 3), randn(3))


@pytest.mark.parametrize(
    ("times", "values", "kind", "message"),
    [
        (torch.arange(3.0), torch.ones(3), "nearest", "kind must be"),
        ([0, 1], torch.ones(2), "linear", "must be a tensor"),
        (torch.arange(3.0), torch.ones(2, 3), "linear", "first axis"),
        (torch.ones(3), torch.ones(3), "linear", "strictly increasing"),
        (torch.ones(1), torch.ones(1), "cubic", "at least 2"),
        (torch.arange(3.0), torch.arange(3), "linear", "floating point"),
    ],
)
def test_bad_arguments(times, values, kind, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loopfuse.interpolate(times, values, kind)


def test_integer_times_keep_their_precision():
    times = 1_700_000_000 + 4 * torch.arange(3)
    assert loopfuse.interpolate(times, torch.tensor([0.0, 4.0, 8.0]))(1_700_000_003) == 3
