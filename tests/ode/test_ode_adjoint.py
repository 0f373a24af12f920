"""odeint_adjoint, events and per_sample."""

import math

import pytest
import torch
import torchdiffeq
from torch import nn

import loopfuse
from ode_problems import Pair, assert_like_torchdiffeq, double, network_problem, outcome
from oracle import fusing

STRICT = {"strict": True}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "midpoint"},
        {"method": "midpoint", "options": {"step_size": 0.11}},
        {"method": "bosh3", "rtol": 1e-4, "atol": 1e-5},
        {"method": "bosh3", "rtol": 1e-4, "atol": 1e-5, "adjoint_options": {"norm": "seminorm"}},
    ],
)
def test_adjoint_matches(arguments, backwards):
    assert_like_torchdiffeq(*network_problem(backwards), solver="odeint_adjoint", **arguments)


def test_adjoint_of_a_tuple():
    y0 = double([[1.0, 2.0], [0.5, -1.0]], grad=True), double(0.3, grad=True)
    t = double([0, 0.4, 1], grad=True)
    assert_like_torchdiffeq(Pair(), y0, t, solver="odeint_adjoint", method="heun2")


def test_adjoint_reaches_only_its_parameters():
    root, other = double([0.5, 1.5], grad=True), double([0.1, 0.2], grad=True)
    results = []
    for solver in (torchdiffeq.odeint_adjoint, loopfuse.odeint_adjoint):
        rate = root.square()
        results.append(
            outcome(
                solver,
                lambda t, y: other - rate * y + root,
                double([1.0, 2.0]),
                double([0, 0.5, 1]),
                leaves=[root, other],
                method="euler",
                adjoint_params=[root],
            )
        )
    torch.testing.assert_close(results[1], results[0], rtol=1e-10, atol=1e-10)


def test_adjoint_memory_does_not_grow_with_the_steps():
    def saved_bytes(step_size):
        sizes = []
        options = STRICT | {"step_size": step_size}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            loopfuse.odeint_adjoint(*network_problem(), method="midpoint", options=options)
        return sum(sizes)

    assert 0 < saved_bytes(0.1) == saved_bytes(0.0001)


def test_adjoint_refuses_a_second_derivative():
    func, y0, t = network_problem()
    y = loopfuse.odeint_adjoint(func, y0, t, method="midpoint")
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(y.sum(), y0, create_graph=True)


class Ball(nn.Module):
    def __init__(self):
        super().__init__()
        self.gravity = nn.Parameter(double(9.8))

    def forward(self, t, state):
        return state[1], -self.gravity.expand_as(state[1])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("interface", [loopfuse.odeint, loopfuse.odeint_adjoint])
def test_the_time_of_a_bounce_has_exact_gradients(interface, reverse):
    ball, height, start = Ball(), double([10.0], grad=True), double(0.5, grad=True)
    time, (heights, speeds) = loopfuse.odeint_event(
        ball,
        (height, double([0.0])),
        start,
        event_fn=lambda t, state: state[0],
        reverse_time=reverse,
        odeint_interface=interface,
        method="adaptive_heun",
        atol=1e-10,
        rtol=1e-10,
        options=STRICT,
    )
    fall = (2 * height[0] / ball.gravity).sqrt() * (-1 if reverse else 1)
    leaves = [height, start, ball.gravity]
    for actual, exact in ((time, start + fall), (speeds[-1, 0], -ball.gravity * fall)):
        found, wanted = (
            torch.autograd.grad(x, leaves, retain_graph=True, materialize_grads=True)
            for x in (actual, exact)
        )
        torch.testing.assert_close((actual, found), (exact, wanted), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(heights[:, 0], double([10, 0]), rtol=0, atol=1e-6)


def fading(t, y):
    return y.square().mean() - 0.6 * t


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "midpoint", "options": {"step_size": 0.05}},
        {"method": "bosh3", "rtol": 1e-4, "options": {"first_step": 0.05}},
    ],
)
def test_events_match(arguments):
    func, y0, t = network_problem()
    arguments = arguments | {"event_fn": fading, "atol": 1e-12}
    assert_like_torchdiffeq(func, y0, t[0], solver="odeint_event", **arguments)
    with torch.no_grad():
        assert_like_torchdiffeq(func, y0, t[:2], **arguments)


def test_an_event_that_never_comes_is_an_error():
    func, y0, t = network_problem()
    options = STRICT | {"step_size": 1e-6}
    with pytest.raises(RuntimeError, match=r"stopped at t = 0\.27.*max_num_steps = 20000"):
        loopfuse.odeint(func, y0, t[:2], event_fn=fading, method="midpoint", options=options)


class Oscillators(nn.Module):
    """Each row has a frequency of its own."""

    def __init__(self, frequencies):
        super().__init__()
        self.frequencies = nn.Parameter(double(frequencies)[:, None])
        self.coupling = nn.Parameter(double([[0.0, 1.0], [-1.0, -0.1]]))

    def forward(self, t, y):
        return self.frequencies * (y @ self.coupling) + torch.sin(t * self.frequencies)


@pytest.mark.parametrize("tracks", [True, False])
def test_per_sample_solves_each_row_as_if_alone(tracks):
    torch.manual_seed(0)
    frequencies = [1.0, 40.0, 0.5, 6.0, 1.1]
    y0 = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    t = double([0, 0.3, 1], grad=True)
    arguments = {"method": "bosh3", "rtol": 1e-4, "atol": 1e-6}
    batch, alone = Oscillators(frequencies), [Oscillators([each]) for each in frequencies]
    with torch.set_grad_enabled(tracks):
        options = {"first_step": 0.01}
        actual = loopfuse.odeint(batch, y0, t, options=options | {"per_sample": True}, **arguments)
        rows = zip(alone, y0.split(1))
        expected = torch.cat(
            [torchdiffeq.odeint(*r, t, options=options, **arguments) for r in rows], 1
        )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    if tracks:
        weights = torch.randn_like(actual)
        found = torch.autograd.grad(actual, [y0, t, *batch.parameters()], weights)
        expected.backward(weights)
        own = torch.cat([row.frequencies.grad for row in alone])
        wanted = y0.grad, t.grad, own, sum(row.coupling.grad for row in alone)
        torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-10)


def test_per_sample_names_the_row_that_fails():
    func, y0 = Oscillators([1.0, 1.0, 1.0, math.nan, 1.0]), torch.ones(5, 2, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="t = 0 in row 3"):
        loopfuse.odeint(func, y0, double([0, 1]), method="bosh3", options={"per_sample": True})


def test_per_sample_refuses_rows_that_interact():
    y0 = torch.ones(3, 2, dtype=torch.float64)
    with pytest.raises(loopfuse.CaptureError, match="not independent"):
        loopfuse.odeint(
            lambda t, y: y - y.mean(0), y0, double([0, 1]), options={"per_sample": True}
        )


def test_per_sample_with_the_adjoint():
    func, y0, t = Oscillators([1.0, 4.0, 0.5, 6.0, 1.1]), double([[1, 0]] * 5, True), double([0, 1])
    arguments = {"method": "bosh3", "rtol": 1e-10, "atol": 1e-10}
    actual = outcome(
        loopfuse.odeint_adjoint, func, y0, t, options={"per_sample": True}, **arguments
    )
    expected = outcome(torchdiffeq.odeint, func, y0, t, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("rtol", [1e-4, 1e-7])
@pytest.mark.parametrize("drain", [0.3, 0.7, 1.1])
def test_a_start_at_the_edge_of_the_domain(drain, rtol):
    drain = torch.tensor(drain, dtype=torch.float64, requires_grad=True)
    y0, t = torch.zeros(2, dtype=torch.float64), torch.tensor([0.0, 2], dtype=torch.float64)

    def slope(t, y):
        return 1 - drain * y.sqrt()

    exact = torchdiffeq.odeint(slope, y0, t, rtol=1e-10, atol=1e-12)[-1, 0]
    with fusing():
        level = loopfuse.odeint_adjoint(
            slope, y0, t, rtol=rtol, atol=rtol / 100, adjoint_params=(drain,)
        )[-1, 0]
    (expected,), (found,) = (torch.autograd.grad(y, drain) for y in (exact, level))
    torch.testing.assert_close(found, expected, rtol=10 * rtol, atol=0)


def test_an_adjoint_that_fails_far_from_the_start_raises():
    y0 = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    t = torch.tensor([0.0, 2], dtype=torch.float64)
    solution = loopfuse.odeint_adjoint(lambda t, y: -y.sqrt(), y0, t, adjoint_params=())
    with pytest.raises(RuntimeError, match="not finite"):
        solution.sum().backward()
