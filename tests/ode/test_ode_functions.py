"""Right-hand sides that are complex, branch, take gradients or read recorded inputs."""

import math

import pytest
import torch
import torchdiffeq
from torch import nn

import loopfuse
from ode_problems import assert_like_torchdiffeq, double, network_problem, outcome
from oracle import assert_same, mostly_large

FIXED = {"method": "midpoint", "options": {"step_size": 0.125}}
ADAPTIVE = {"method": "bosh3", "rtol": 1e-4, "atol": 1e-5, "options": {"first_step": 0.1}}
TIMES = [0.0, 0.7, 2.0]


def like_torchdiffeq(func, y0, solver="odeint", **arguments):
    assert_like_torchdiffeq(func, y0, double(TIMES), solver, **arguments)


class Oscillators(nn.Module):
    def __init__(self):
        super().__init__()
        self.coupling = nn.Parameter(torch.randn(3, 3, dtype=torch.complex128) / 3)
        self.pitch = double([1, 2, 3])

    def forward(self, t, z):
        return (1j * self.pitch + 1 - z.abs() ** 2) * z + z.conj() @ self.coupling * t


@pytest.mark.parametrize(
    ("solver", "arguments", "shape"),
    [
        ("odeint", ADAPTIVE, (2, 3)),
        pytest.param("odeint", FIXED, (3,), marks=pytest.mark.large),
        pytest.param("odeint_adjoint", FIXED, (2, 3), marks=pytest.mark.large),
    ],
)
def test_complex_states(solver, arguments, shape):
    torch.manual_seed(0)
    y0 = torch.randn(shape, dtype=torch.complex128, requires_grad=True)
    func, t = Oscillators(), double(TIMES)

    def run(library, **options):
        def solve(*args):
            settings = arguments | {"options": arguments["options"] | options}
            return torch.view_as_real(getattr(library, solver)(*args, **settings))

        return outcome(solve, func, y0, t)

    assert_same(run(loopfuse, strict=True), run(torchdiffeq))


def pulse(t, y):
    if t > 0.3 and t < 0.8:
        return 2 - y
    if 1.1 < t <= 1.4 or y.sum() < 0.1:
        return y.cos()
    return -y * y if t < 1.8 else -y


def with_numbers(t, y):
    doses = torch.arange(8).double().cos()
    return math.sin(t) + doses[int(t * 2)] * float(t) - y


def with_a_side_that_has_no_slope(t, y):
    return (t - 1).sqrt() * y if t > 1.01 else -y


@pytest.mark.parametrize(
    ("func", "solver"),
    mostly_large(
        [
            (pulse, "odeint"),
            (pulse, "odeint_adjoint"),
            (with_numbers, "odeint"),
            (with_a_side_that_has_no_slope, "odeint"),
            (with_a_side_that_has_no_slope, "odeint_adjoint"),
        ],
        [(pulse, "odeint"), (with_numbers, "odeint")],
    ),
)
def test_branches_and_numbers(func, solver):
    extra = {"adjoint_params": ()} if solver == "odeint_adjoint" else {}
    like_torchdiffeq(func, double([1, -0.5], grad=True), solver, **FIXED, **extra)


def test_an_index_that_is_valid_on_one_side_only():
    doses = double([1, 2, 3, 4])

    def func(t, y):
        return doses[int(t * 4)] - y if t < 1 else -y

    like_torchdiffeq(func, double([1.0], grad=True), **FIXED)


class Flow(nn.Module):
    """A continuous normalising flow."""

    def __init__(self, marks):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).double()
        self.marks = marks

    def forward(self, t, state):
        z, _ = state
        with torch.set_grad_enabled(True):
            if self.marks:
                z.requires_grad_(True)
            elif not z.requires_grad:
                z = z.detach().requires_grad_()
            dz = self.net(z) * (1 + t)
            trace = sum(
                torch.autograd.grad(dz[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2)
            )
        return dz, -trace[:, None]


@pytest.mark.parametrize(
    ("solver", "marks"),
    mostly_large(
        [(solver, marks) for solver in ("odeint", "odeint_adjoint") for marks in (True, False)],
        [("odeint_adjoint", True), ("odeint", False)],
    ),
)
def test_a_function_that_takes_gradients(solver, marks):
    torch.manual_seed(0)
    func, y0 = Flow(marks), (torch.randn(4, 2).double(), torch.zeros(4, 1).double())
    like_torchdiffeq(func, y0, solver, **FIXED)
    with torch.no_grad():
        like_torchdiffeq(func, y0, solver, **FIXED)


@pytest.mark.parametrize(
    ("kind", "solver"),
    mostly_large(
        [(k, s) for k in ("linear", "cubic", "previous") for s in ("odeint", "odeint_adjoint")],
        [("cubic", "odeint")],
    ),
)
def test_a_recorded_input(kind, solver):
    class Driven(nn.Module):
        def __init__(self):
            super().__init__()
            times, values = torch.rand(40).double().cumsum(0) / 12, torch.randn(40, 2, 3).double()
            self.drive = loopfuse.interpolate(times, nn.Parameter(values), kind)

        def forward(self, t, y):
            return self.drive(t) - y

    like_torchdiffeq(Driven(), torch.zeros(2, 3).double(), solver, **FIXED)


def test_a_custom_function_under_step_control():
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    like_torchdiffeq(lambda t, y: Halved.apply(y) - t, double([1, 2], grad=True), **ADAPTIVE)


def test_the_dense_solution():
    func, y0, t = network_problem()
    times, arguments = double([[0.3, 2.0], [1.0, 0.25]]), {"options": {"first_step": 0.1}}
    start, end = t.detach()[[0, -1]]
    expected = torchdiffeq.odeint_dense(func, y0, start, end, **arguments)
    solution = loopfuse.odeint_dense(func, y0, start, end, **arguments)
    ours, theirs = solution(times).flatten(0, 1), torch.stack([*map(expected, times.flatten())])
    assert_same(ours, theirs)
    assert_same(solution(0.3), theirs[0])
    assert_same(*(torch.autograd.grad(ys.sum(), func.layer.weight) for ys in (ours, theirs)))
    with pytest.raises(ValueError, match=r"known from t = 0\.25 to 2\.25"):
        solution(3.0)


@pytest.mark.large
def test_an_endless_solve_whose_event_time_has_a_zero_gradient():
    func, y0, _ = network_problem()
    time, _ = loopfuse.odeint_adjoint(
        func, y0, double([0, math.inf]), event_fn=lambda t, y: y.square().mean() - t
    )
    assert 0 < time < 2
    assert not torch.autograd.grad(time, y0)[0].any()


def test_options_that_may_be_zero():
    options = {"first_step": 0, "min_step": 0.01, "dfactor": 0}
    func, y0, t = network_problem()
    assert_like_torchdiffeq(func, y0, t, **ADAPTIVE | {"options": options})


def test_a_method_that_only_torchdiffeq_knows(monkeypatch):
    solvers = torchdiffeq._impl.adjoint.SOLVERS
    monkeypatch.setitem(solvers, "newer", solvers["heun2"])
    with pytest.warns(loopfuse.FallbackWarning, match="the solve of Network .*\n.*\n.*newer"):
        actual = outcome(loopfuse.odeint, *network_problem(), method="newer")
    assert_same(actual, outcome(torchdiffeq.odeint, *network_problem(), method="heun2"))


DOSES, KNOTS = [1, 0.5, 3, 2.5, 0], double([0, 0.3, 1.1, 1.6])


def step_current(t, y):
    return (0 if t < 0.6 else 2.5) * 2 - y


def number_or_tensor(t, y):
    drive = 0.0
    if t > 0.6:
        drive = torch.sin(t)
    return drive - y


def bounded_lookup(t, y):
    return KNOTS[min(torch.searchsorted(KNOTS, t.detach(), right=True), len(KNOTS) - 1)] - y


def list_of_doses(t, y):
    return DOSES[int(2 * t)] - y


def extremes(t, y):
    return min(t, 0.4) + max(y[0], 0) - 2 * y


@pytest.mark.parametrize(
    "func",
    mostly_large(
        [step_current, number_or_tensor, bounded_lookup, list_of_doses, extremes], [step_current]
    ),
)
def test_python_numbers_that_a_tensor_chooses(func):
    like_torchdiffeq(func, double([-0.5, 1], grad=True), **FIXED)


@pytest.mark.large
def test_a_slope_that_is_a_number():
    found = loopfuse.odeint(
        lambda t, y: 2.0, double([1, 2]), double(TIMES), options={"strict": True}
    )
    torch.testing.assert_close(found[-1], double([5, 6]))


@pytest.mark.large
def test_a_dense_solution_has_its_slope_at_both_ends():
    solution, times = (
        loopfuse.odeint_dense(lambda t, y: -y, double(1.0), 0, 2),
        double([0, 2], grad=True),
    )
    (slopes,) = torch.autograd.grad(solution(times).sum(), times)
    torch.testing.assert_close(slopes, -torch.exp(-times), rtol=1e-4, atol=0)
