"""`method="rodas4"`, against SciPy's Radau and against explicit methods at tight tolerances."""

import math

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp

import loopfuse
from ode_problems import Pair, double, network_problem, outcome
from oracle import assert_same, mostly_large
from stiff_problems import STIFF

RODAS = {"method": "rodas4", "rtol": 1e-9, "atol": 1e-11}
TIGHT = {"method": "dopri5", "rtol": 1e-11, "atol": 1e-12}


def assert_like_an_explicit_method(func, y0, t, solver="odeint", **arguments):
    actual = outcome(getattr(loopfuse, solver), func, y0, t, **RODAS, **arguments)[:2]
    fixed_start = {"first_step": 1e-3}  # which torchdiffeq would otherwise differentiate
    expected = outcome(torchdiffeq.odeint, func, y0, t, **TIGHT, options=fixed_start, **arguments)[
        :2
    ]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", mostly_large(STIFF, ["robertson"]))
def test_standard_problems(name):
    slopes, start, end, floor = STIFF[name]
    times, tolerances = np.linspace(0, end, 8), {"rtol": 1e-9, "atol": 1e-9 * floor}
    expected = solve_ivp(
        lambda t, y: slopes(np.stack, y), (0, end), start, "Radau", times, **tolerances
    )
    actual = loopfuse.odeint(
        lambda t, y: slopes(torch.stack, y),
        double(start),
        torch.tensor(times),
        method="rodas4",
        options={"max_num_steps": 10_000},
        **tolerances,
    )
    np.testing.assert_allclose(actual, expected.y.T, rtol=1e-6, atol=1e-6 * floor)


def test_values_and_gradients_in_both_directions():
    for backwards in (False, True):
        assert_like_an_explicit_method(*network_problem(backwards))


def test_the_order_is_at_least_four():
    func, y0, t = network_problem()
    t = double([0, 2], grad=True)
    exact = torchdiffeq.odeint(func, y0, t, **TIGHT)[-1]

    def error(step):
        options = {"min_step": step, "max_step": step}
        return (loopfuse.odeint(func, y0, t, method="rodas4", options=options)[-1] - exact).norm()

    assert math.log2(error(2**-4).item() / error(2**-6).item()) / 2 > 3.9


@pytest.mark.large
def test_a_tuple_whose_rows_interact():
    y0 = torch.randn(3, 2).double().requires_grad_(), double(0.5, grad=True)
    assert_like_an_explicit_method(Pair(), y0, double([0, 0.4, 1]))


@pytest.mark.large
def test_the_adjoint_and_second_derivatives():
    func, y0, t = network_problem()
    assert_like_an_explicit_method(func, y0, t, "odeint_adjoint")

    def curvature(solver, **arguments):
        (first,) = torch.autograd.grad(
            solver(func, y0, t, **arguments).sum(), y0, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), func.layer.weight)

    expected = curvature(torchdiffeq.odeint, **TIGHT)
    torch.testing.assert_close(curvature(loopfuse.odeint, **RODAS), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.large
def test_each_row_has_its_own_steps():
    rates = double([[1.0], [1e3], [1e6]], grad=True)
    y0, t = torch.ones(3, 2).double(), double([0, 0.5, 2])

    def solve(rate, rows, **options):
        def func(t, y):
            return rate * (torch.cos(t) - y * y.flip(1).abs())

        return loopfuse.odeint(func, y0[rows], t, method="rodas4", options=options)

    together = solve(rates, slice(None), per_sample=True)
    alone = torch.cat([solve(rates[i : i + 1], slice(i, i + 1)) for i in range(3)], 1)
    torch.testing.assert_close(together, alone, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(*(torch.autograd.grad(ys.sum(), rates) for ys in (together, alone)))


@pytest.mark.large
def test_systems_may_lie_along_any_axis():
    def func(t, y):
        return torch.stack([y[1], 50 * (1 - y[0] ** 2) * y[1] - y[0]])

    y0 = torch.rand(2, 20, 30, dtype=torch.float64)  # too many variables for one system
    with torch.no_grad():
        assert_like_an_explicit_method(func, y0, double([0, 0.5]))


class Rounding(torch.autograd.Function):
    """Its value has a slope of one, and its gradient says otherwise."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(
    "hidden", mostly_large([torch.Tensor.detach, Rounding.apply], [torch.Tensor.detach])
)
def test_the_jacobian_is_of_the_values_and_gradients_are_not(hidden):
    rate = double([2.0, 3.0], grad=True)

    def func(t, y):
        return rate * (torch.cos(t) - hidden(y) * (1 + y * y)) - y

    y0 = double([0.3, 2.0], grad=True)
    assert_like_an_explicit_method(func, y0, double([0, 0.5, 1]), leaves=[rate])
    rate = double([1e6, 1e7], grad=True)
    loopfuse.odeint(func, y0, double([0, 1]), method="rodas4", options={"max_num_steps": 500})


@pytest.mark.large
def test_a_jump_an_event_and_an_infinite_slope():
    def func(t, y):
        return torch.where(t < 1, 1, 3) + y.sqrt()

    y0, t = double([0.0]), double([0, 2])
    arguments = {"options": {"jump_t": double([1])}, "event_fn": lambda t, y: y - 4}
    expected = torchdiffeq.odeint(func, y0, t, **TIGHT, **arguments)
    torch.testing.assert_close(loopfuse.odeint(func, y0, t, **RODAS, **arguments), expected)


def test_an_explicit_method_suggests_it():
    func, y0, t = network_problem()
    func.leak = 1e6
    with pytest.raises(RuntimeError, match='stiff, use method="rodas4"'):
        loopfuse.odeint(func, y0, t, options={"max_num_steps": 100})


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda t, y: y.mean() - y, "at most 256 variables"),
        (lambda t, y: torch.fft.rfft(y).real[:1] - y, "needs a Jacobian"),
    ],
)
def test_what_it_cannot_take(func, message):
    with pytest.raises(loopfuse.CaptureError, match=message):
        loopfuse.odeint(func, torch.ones(300), torch.tensor([0.0, 1]), method="rodas4")


def test_one_time_gives_the_start():
    y0 = double([1.0])
    assert_same(loopfuse.odeint(lambda t, y: -y, y0, double([0]), method="rodas4"), y0[None])


@pytest.mark.parametrize("rate", mostly_large([1e4, 1e9], [1e9]))
def test_outputs_inside_steps_keep_to_the_tolerance(rate):
    t = torch.linspace(0, 10, 201, dtype=torch.float64)
    exact = rate * (rate * t.sin() - t.cos() + torch.exp(-rate * t)) / (1 + rate**2)
    found = loopfuse.odeint(lambda t, y: rate * (t.sin() - y), double(0.0), t, method="rodas4")
    torch.testing.assert_close(found, exact, rtol=0, atol=5e-7)


@pytest.mark.large
def test_an_explicit_adjoint_finds_the_response_of_a_state_at_rest():
    drive, matrix = double(0.0, grad=True), double([[-0.1, 5], [-5, -0.1]])
    exact = torch.linalg.solve(matrix, (torch.matrix_exp(3 * matrix) - torch.eye(2)).sum(1))[0]

    def response(**arguments):
        return loopfuse.odeint_adjoint(
            lambda t, y: matrix @ y + drive,
            double([0, 0]),
            double([0, 3]),
            method="rodas4",
            adjoint_params=[drive],
            **arguments,
        )[-1, 0]

    (found,) = torch.autograd.grad(response(adjoint_method="dopri5"), drive)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=0)
    with pytest.warns(UserWarning, match="have no effect"):
        response(adjoint_rtol=1e-3)
