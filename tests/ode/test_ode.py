"""odeint against torchdiffeq in float64, and against known solutions."""

import math

import pytest
import torch
import torchdiffeq

import loopfuse
from ode_problems import Network, Pair, assert_like_torchdiffeq, double, network_problem, outcome

FIXED = {"euler": 1, "midpoint": 2, "heun2": 2, "heun3": 3, "rk4": 4}
ADAPTIVE = {"adaptive_heun": 2, "fehlberg2": 2, "bosh3": 3, "dopri5": 5, "tsit5": 5, "dopri8": 8}
STRICT = {"strict": True}


@pytest.mark.parametrize("method", FIXED)
def test_fixed_steps_match(method):
    assert_like_torchdiffeq(*network_problem(), method=method)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step_size": 0.125},
        {"step_size": 0.07, "interp": "cubic"},
        {"grid_constructor": lambda func, y0, t: t[0] + (t[-1] - t[0]) * double([0, 0.25, 0.5, 1])},
    ],
)
def test_grids_match(options, backwards):
    assert_like_torchdiffeq(*network_problem(backwards), method="midpoint", options=options)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("method", ["dopri5", "bosh3", "fehlberg2", "adaptive_heun"])
def test_adaptive_methods_take_the_same_steps(method, backwards):
    # torchdiffeq differentiates its guess of a first step; a given one keeps gradients equal.
    options = {"first_step": 0.5}
    assert_like_torchdiffeq(
        *network_problem(backwards), method=method, rtol=1e-3, atol=1e-4, options=options
    )


def test_defaults_match_to_their_tolerance():
    func, y0, t = network_problem()
    assert_like_torchdiffeq(func, y0, t, tolerance=1e-6)
    with torch.no_grad():
        assert_like_torchdiffeq(func, y0, t)


def test_dopri8_matches():
    with torch.no_grad():
        assert_like_torchdiffeq(
            lambda t, y: -t * y * y, double([1.0, 2.0]), double([0, 0.7, 9]), method="dopri8"
        )


def riccati(t, y):
    return -2 * t * y * y


@pytest.mark.parametrize(("method", "order"), (FIXED | ADAPTIVE).items())
def test_order_of_convergence(method, order):
    def error(steps):
        width = 2 / steps
        forced = {"first_step": width, "min_step": width, "max_step": width}
        options = STRICT | ({} if method in FIXED else forced)
        t = torch.linspace(0, 2, steps + 1, dtype=torch.float64)
        y = loopfuse.odeint(riccati, double([1.0]), t, method=method, options=options)
        return (y[:, 0] - 1 / (1 + t * t)).abs().max()

    steps = {8: 16, 5: 64, 4: 64}.get(order, 1024)
    assert math.log2(error(steps) / error(2 * steps)) == pytest.approx(order, abs=0.5)


def test_tsit5_is_accurate_between_steps():
    t = torch.linspace(0, 5, 200, dtype=torch.float64)
    y = loopfuse.odeint(riccati, double([1.0]), t, method="tsit5", options=STRICT)
    torch.testing.assert_close(y[:, 0], 1 / (1 + t * t), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "heun2"},
        {"method": "bosh3", "rtol": (2**-10, 2**-17), "atol": 1e-5, "options": {"first_step": 0.1}},
    ],
)
def test_tuple_states(arguments):
    y0 = double([[1.0, 2.0], [0.5, -1.0]], grad=True), double(0.3, grad=True)
    assert_like_torchdiffeq(Pair(), y0, double([0, 0.4, 1], grad=True), **arguments)


def test_tolerances_per_element():
    func, y0, t = network_problem()
    with torch.no_grad():
        assert_like_torchdiffeq(
            func, y0, t, method="bosh3", rtol=double([1e-3, 1e-6, 1e-2]), atol=double([[1e-6]] * 4)
        )


def switched(t, y):
    return torch.where(t < 0.5, -y, 2 * y) * torch.where(t > 0.0, 1.0, 3.0)


@pytest.mark.parametrize("times", [[0, 0.3, 1], [1, 0.3, 0.1]])
def test_step_t_and_jump_t(times):
    options = {"jump_t": double([0.5]), "step_t": double([0.8, 0.3]), "first_step": 0.07}
    y0, t = double([1.0, 2.0], grad=True), double(times, grad=True)
    assert_like_torchdiffeq(switched, y0, t, method="bosh3", rtol=1e-4, options=options)


def test_perturb_reads_the_field_inside_the_step():
    y0, t = double([1.0, 2.0]), double([0, 0.5, 1])
    assert_like_torchdiffeq(switched, y0, t, method="heun2", options={"perturb": True})


@pytest.mark.parametrize(("method", "options"), [("rk4", {"step_size": 0.1}), ("dopri5", {})])
def test_float32(method, options):
    func, y0, t = network_problem()
    arguments = {"method": method, "rtol": 1e-5, "atol": 1e-6}
    expected = torchdiffeq.odeint(func, y0, t, options=options, **arguments)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), y0)
    actual = loopfuse.odeint(
        func.float(), y0.float(), t.detach().float(), options=options | STRICT, **arguments
    )
    (gradient,) = torch.autograd.grad(actual.sum(), y0)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-4, atol=1e-4)


def test_float32_times_with_a_float64_state():
    t = torch.linspace(0, 1, 8)
    options = {"step_size": 0.03}
    assert_like_torchdiffeq(lambda t, y: -y, double([1.0]), t, method="euler", options=options)


def test_a_long_solve_spans_many_launches():
    turn = double([1, -1])
    t = torch.linspace(0, 3000, 50, dtype=torch.float64)
    for method, options in {"dopri5": {}, "rk4": {"step_size": 3000 / 49 / 4000}}.items():
        y = loopfuse.odeint(
            lambda t, y: y.flip(0) * turn,
            double([0, 1]),
            t,
            method=method,
            rtol=1e-10,
            atol=1e-10,
            options=options | STRICT,
        )
        torch.testing.assert_close(y[:, 0], t.sin(), rtol=0, atol=1e-5)


def test_one_time_gives_the_first_state():
    y0 = double([1.0, 2.0])
    assert torch.equal(loopfuse.odeint(riccati, y0, double([3]), options=STRICT), y0[None])


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "midpoint"},
        {"method": "midpoint", "options": {"step_size": 0.125}},
        {"method": "midpoint", "options": {"step_size": 0.07, "interp": "cubic"}},
        {"method": "bosh3", "rtol": 1e-2, "atol": 1e-3, "options": {"first_step": 0.5}},
    ],
)
def test_second_derivatives(arguments):
    results = []
    for solver in (torchdiffeq.odeint, loopfuse.odeint):
        func, y0, t = network_problem(backwards=True)
        y = solver(func, y0, t, **arguments)
        (first,) = torch.autograd.grad(y.square().sum(), y0, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), [y0, t, *func.parameters()]))
    torch.testing.assert_close(results[1], results[0], rtol=1e-10, atol=1e-10)


def test_the_first_state_may_be_edited_after_the_solve():
    func, y0, t = network_problem()
    start = y0.clone()
    actual = loopfuse.odeint(func, start, t, method="euler", options=STRICT)
    start.zero_()
    expected = torchdiffeq.odeint(func, y0, t, method="euler")
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), y0) for y in (actual, expected)))


def test_fixed_steps_need_no_tolerances():
    assert_like_torchdiffeq(*network_problem(), method="euler", rtol=None, atol=None)


def test_the_inverse_of_a_constant_is_taken_once_and_still_checked():
    mass = double([[2, 0.5], [0.1, 1]], grad=True)

    def pull(t, y):
        return -torch.linalg.inv(mass) @ y

    y0, t = double([1, 2]), double([0, 0.5, 1])
    assert_like_torchdiffeq(pull, y0, t, method="euler", leaves=[mass])
    mass = torch.zeros_like(mass)
    with pytest.raises(torch.linalg.LinAlgError):
        outcome(loopfuse.odeint, pull, y0, t, method="euler", options=STRICT)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
def test_custom_functions_keep_their_backward(solver):
    extra = {"adjoint_params": ()} if solver == "odeint_adjoint" else {}
    y0, t = double([0.4, -0.3], grad=True), double([0, 0.3, 0.5])
    assert_like_torchdiffeq(
        lambda t, y: Surrogate.apply(y) - 2 * y, y0, t, solver=solver, method="heun3", **extra
    )


def test_a_warm_call_sees_new_values_and_builds_nothing():
    func, y0, t = network_problem()
    assert_like_torchdiffeq(func, y0, t, method="euler")
    compiles = loopfuse.stats().compiles
    other = Network()
    other.leak = 0.25
    assert_like_torchdiffeq(other, y0, double([0, 1, 1.5, 1.7, 2, 3], grad=True), method="euler")
    assert loopfuse.stats().compiles == compiles


def test_batched_gradients():
    func, y0, t = network_problem()
    expected, actual = (
        torch.autograd.functional.jacobian(
            lambda y: solver(func, y, t, method="midpoint"), y0, vectorize=True
        )
        for solver in (torchdiffeq.odeint, loopfuse.odeint)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def test_a_count_may_advance_twice_in_a_call():
    class Twice(Network):
        def forward(self, t, y):
            self.nfe = 1 + self.nfe
            return super().forward(t, y)

    assert_like_torchdiffeq(Twice(), *network_problem()[1:], method="euler")


def test_an_input_looked_up_by_time():
    drive = torch.randn(11, 2, dtype=torch.float64, requires_grad=True)
    assert_like_torchdiffeq(
        lambda t, y: drive[(t * 10).long()] - y,
        double([[1, 2]], grad=True),
        double([0, 0.55, 0.98]),
        method="euler",
        leaves=[drive],
    )


@pytest.mark.parametrize("method", ["tsit5", "dopri8"])
def test_gradients_of_a_known_solution(method):
    y0, t = double([0.5], grad=True), double([0, 1.5])
    options = STRICT | {"step_t": t[1:]}
    y = loopfuse.odeint(riccati, y0, t, method=method, rtol=1e-10, atol=1e-10, options=options)
    actual, exact = (torch.autograd.grad(x, y0) for x in (y[-1], y0 / (1 + y0 * 1.5**2)))
    torch.testing.assert_close(actual, exact, rtol=1e-8, atol=0)


def test_a_batch_large_enough_for_threads():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64, dtype=torch.float64)
    y0 = torch.randn(16, 64, dtype=torch.float64, requires_grad=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_like_torchdiffeq(
            lambda t, y: layer(y.tanh()) * t - y,
            y0,
            double([0, 0.33, 1]),
            method="heun2",
            options={"step_size": 0.05},
            leaves=list(layer.parameters()),
        )
    finally:
        torch.set_num_threads(threads)
