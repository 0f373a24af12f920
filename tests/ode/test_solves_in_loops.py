"""Solves inside a compiled loop, and solves that are too short for a launch."""

import pytest
import torch
import torchdiffeq
from torch import nn

import loopfuse
from ode_problems import Network, Pair, double, network_problem, outcome
from oracle import assert_same, fallbacks, fusing, mostly_large


class OdeRnn(nn.Module):
    def __init__(self, solver, span, **arguments):
        super().__init__()
        torch.manual_seed(0)
        self.func, self.cell = Network(), nn.RNNCell(2, 3).double()
        self.solver, self.span, self.arguments = solver, span, arguments

    def forward(self, xs, times):
        h, paths = xs.new_zeros(xs.shape[1], 3), []
        for i in range(len(xs)):
            path = self.solver(self.func, h, times[i : i + self.span], **self.arguments)
            h = self.cell(xs[i], path[-1])
            paths.append(path)
        return torch.stack(paths)


def run(model, times):
    xs = torch.linspace(-1, 1, 40 * 4).double().view(40, 2, 2)
    times = times.clone().requires_grad_()
    paths = model(xs, times)
    return paths, torch.autograd.grad(paths.sin().sum(), [times, *model.parameters()])


def uneven_times(sign=1):
    return sign * (0.21 + torch.arange(44).double().sin() / 5).cumsum(0)


CASES = [
    (loopfuse.odeint, "euler", None, 2, 1),
    (torchdiffeq.odeint, "rk4", None, 3, -1),
    (loopfuse.odeint, "euler", 0.11, 2, -1),
    (torchdiffeq.odeint, "midpoint", 0.25, 3, 1),
]


@pytest.mark.parametrize(
    ("solver", "method", "step", "span", "sign"), mostly_large(CASES, [CASES[0], CASES[2]])
)
def test_fixed_steps_fuse_with_the_loop(solver, method, step, span, sign):
    arguments = {"method": method, "options": {} if step is None else {"step_size": step}}
    eager, model = OdeRnn(torchdiffeq.odeint, span, **arguments), OdeRnn(solver, span, **arguments)
    expected, compiled = run(eager, uneven_times(sign)), loopfuse.compile(model, strict=True)
    with fusing():
        assert_same(run(compiled, uneven_times(sign)), expected)
    assert model.func.nfe == eager.func.nfe
    report = loopfuse.explain(model, torch.zeros(40, 2, 2).double(), uneven_times(sign))
    assert [(loop.function, loop.steps) for loop in report.loops] == [("OdeRnn.forward", 40)]


@pytest.mark.large
def test_a_bound_on_the_steps_grows_until_it_holds():
    arguments = {"method": "euler", "options": {"step_size": 0.06}}
    compiled = loopfuse.compile(OdeRnn(loopfuse.odeint, 2, **arguments))
    run(compiled, uneven_times())
    with fusing(40):
        actual = run(compiled, uneven_times())
    assert_same(actual, run(OdeRnn(torchdiffeq.odeint, 2, **arguments), uneven_times()))


def test_times_that_stand_still_raise_as_they_do_outside():
    times = uneven_times()
    times[30] = times[29]
    with fallbacks(), pytest.raises(ValueError, match="strictly increasing"):
        run(loopfuse.compile(OdeRnn(loopfuse.odeint, 2, method="euler")), times)


@pytest.mark.large
def test_an_adaptive_solve_runs_by_itself():
    arguments = {"method": "bosh3", "rtol": 1e-4, "atol": 1e-5, "options": {"first_step": 0.1}}
    with fallbacks() as messages:
        actual = run(loopfuse.compile(OdeRnn(loopfuse.odeint, 2, **arguments)), uneven_times())
    assert_same(actual, run(OdeRnn(torchdiffeq.odeint, 2, **arguments), uneven_times()))
    assert ["a loop of its own" in message for message in messages] == [True]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("options", [{}, {"step_size": 0.75}])
def test_a_short_solve_needs_no_kernel(backwards, options):
    before, arguments = loopfuse.stats(), {"method": "euler", "options": options}
    func, y0, t = network_problem(backwards)
    actual = outcome(loopfuse.odeint, func, y0, t[1:], **arguments)
    assert_same(actual, outcome(torchdiffeq.odeint, func, y0, t[1:], **arguments))
    assert loopfuse.stats() == before


def test_a_short_solve_of_a_tuple():
    problem = Pair(), (torch.randn(3, 2).double(), double(0.5, grad=True)), double([0, 0.5])
    results = (outcome(lib.odeint, *problem, method="heun3") for lib in (loopfuse, torchdiffeq))
    assert_same(*results)


@pytest.mark.large
def test_a_function_made_in_the_step_on_a_grid_that_ends_with_no_width():
    def driven(xs, times):
        h = torch.ones_like(xs[0])
        for i, x in enumerate(xs):
            arguments = {"method": "euler", "options": {"step_size": 0.1}}
            h = torchdiffeq.odeint(lambda t, y: x - y, h, times[i : i + 2], **arguments)[-1]
        return h

    xs, times = torch.linspace(-1, 1, 48).double().view(24, 2), torch.arange(25).double() * 0.1
    results = [
        torch.autograd.grad(each(xs, times.requires_grad_()).sum(), times)
        for each in (loopfuse.compile(driven, strict=True), driven)
    ]
    assert_same(*results)
