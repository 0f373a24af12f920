"""Solves that fail, arguments that are wrong, and functions that cannot be fused."""

import signal
import sys
import time

import pytest
import torch
import torchdiffeq
from torch import nn

import loopfuse
from ode_problems import Network, assert_like_torchdiffeq, double, network_problem, outcome

STRICT = {"strict": True}


def power(t, y):
    return y.sqrt() * y * t


def solve(y0, times, **options):
    return loopfuse.odeint(
        power, double(y0), double(times), method="bosh3", options=options | STRICT
    )


def test_a_blow_up_names_its_time():
    # The solution is 1 / (1 - t² / 4)².
    with pytest.raises(RuntimeError, match=r"stopped at t = -(2\.0000|1\.9999).*underflowed"):
        solve([1.0], [0, -3])


def test_nan_names_its_time():
    with pytest.raises(RuntimeError, match=r"stopped at t = 0\.5: .*NaN"):
        solve([-1.0], [0.5, 1])


def test_max_num_steps_counts_between_outputs():
    with pytest.raises(RuntimeError, match=r"stopped at t = 0\.3: .*max_num_steps = 30"):
        solve([1.0], [0, 1], max_num_steps=30, min_step=0.01, max_step=0.01)
    solve([1.0], [0, 0.25, 0.5, 0.75, 1], max_num_steps=30, min_step=0.01, max_step=0.01)


def test_ctrl_c_stops_a_long_solve():
    solve([1.0], [0, 1])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    started = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            solve([1.0], [0, 1], max_step=1e-9)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - started < 5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"t": double([0, 1, 0.5])}, ValueError, r"t\[1\] = 1 is followed by 0.5"),
        ({"t": double([0, 0])}, ValueError, "strictly"),
        ({"t": double([0, torch.inf])}, ValueError, "finite"),
        ({"t": torch.arange(3)}, TypeError, "floating point"),
        ({"t": double([[0, 1]])}, ValueError, "one-dimensional"),
        ({"y0": [1.0]}, TypeError, "tensor or a tuple"),
        ({"y0": torch.arange(3)}, TypeError, "floating point"),
        ({"method": "rk45"}, ValueError, "no method 'rk45'"),
        ({"rtol": -1.0}, ValueError, "negative"),
        ({"atol": double([1, 1, 1])}, ValueError, "broadcast"),
        ({"method": "rk4", "options": {"step_size": 0}}, ValueError, "positive"),
        ({"method": "rk4", "event_fn": power}, ValueError, "step_size"),
        ({"options": {"step_t": [0.5], "jump_t": [0.5]}}, ValueError, "in common"),
        ({"y0": double(1), "options": {"per_sample": True}}, ValueError, "first axis"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        loopfuse.odeint(**{"func": power, "y0": double([1, 2]), "t": double([0, 1])} | change)


class Branches(Network):
    def forward(self, t, y):
        return super().forward(t, y) if t < 1 else -y


class UsesItsCount(Network):
    def forward(self, t, y):
        return super().forward(t, y) / self.nfe


class StopsCounting(Network):
    def forward(self, t, y):
        return super().forward(t, y) if self.nfe < 5 else -y


class Doubles(Network):
    def forward(self, t, y):
        self.nfe *= 2
        return super().forward(t, y)


class Remembers(Network):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(4, 3, dtype=torch.float64)

    def forward(self, t, y):
        slope, self.last = super().forward(t, y) + self.last, y * 0.1
        return slope


class Logs(Network):
    def __init__(self):
        super().__init__()
        self.times = []

    def forward(self, t, y):
        self.times.append(t)
        return super().forward(t, y)


class Noisy(Network):
    def forward(self, t, y):
        return super().forward(t, y) + torch.randn_like(y)


class EditsItsState(Network):
    def forward(self, t, y):
        y.data.mul_(0.9)
        return -y


class Flow(Network):
    """Takes a divergence, as a continuous normalising flow does."""

    def forward(self, t, y):
        with torch.enable_grad():
            y = y if y.requires_grad else y.detach().requires_grad_()
            slope = super().forward(t, y)
            return slope + torch.autograd.grad(slope.sum(), y, create_graph=True)[0]


class Repacks(Network):
    def forward(self, t, y):
        return super().forward(t, y) + torch.tensor(list(y.detach()[0]), dtype=y.dtype)


class RepacksInTheOldWay(Network):
    def forward(self, t, y):
        return super().forward(t, y) + torch.DoubleTensor(list(y.detach()[0]))


class IndexesWithAList(Network):
    def forward(self, t, y):
        return super().forward(t, y) + y[:, [t.long(), 0, 1]]


class Watched(Network):
    def callback_step(self, t, y, dt):
        self.nfe += 100


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
@pytest.mark.parametrize(
    "kind",
    [
        Branches,
        UsesItsCount,
        StopsCounting,
        Doubles,
        Remembers,
        Logs,
        Noisy,
        EditsItsState,
        IndexesWithAList,
        Watched,
    ],
)
def test_what_cannot_be_fused_is_still_right(kind):
    results = []
    for solver in (torchdiffeq.odeint, loopfuse.odeint):
        _, y0, t = network_problem()
        results.append(outcome(solver, kind(), y0, t, method="rk4"))
    torch.testing.assert_close(results[1], results[0], rtol=1e-10, atol=1e-10)
    with pytest.raises(loopfuse.CaptureError):
        loopfuse.odeint(kind(), y0, t, method="rk4", options=STRICT)


@pytest.mark.parametrize("kind", [Repacks, RepacksInTheOldWay])
def test_a_tensor_made_of_the_states_elements_fuses(kind):
    _, y0, t = network_problem()
    expected = outcome(torchdiffeq.odeint, kind(), y0, t, method="rk4")
    _, y0, t = network_problem()
    result = outcome(loopfuse.odeint, kind(), y0, t, method="rk4", options=STRICT)
    torch.testing.assert_close(result, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("start_learns", [True, False])
def test_a_function_that_takes_a_derivative(name, start_learns):
    results = []
    for package in (torchdiffeq, loopfuse):
        _, y0, t = network_problem()
        flow, y0 = Flow(), y0.detach().requires_grad_(start_learns)
        options = {"strict": True} if package is loopfuse else {}
        ys = getattr(package, name)(flow, y0, t.detach(), method="rk4", options=options)
        results.append((ys, torch.autograd.grad(ys.sin().sum(), list(flow.parameters()))))
    torch.testing.assert_close(results[1], results[0], rtol=1e-10, atol=1e-10)


WITHOUT_SOURCE = """
calls, log = 0, []

class Counted(torch.nn.Module):
    nfe = total = 0
    def forward(self, t, y):
        self.nfe += 1
        return -y

class CountedInClass(Counted):
    def forward(self, t, y):
        Counted.total += 1
        return -y * Counted.total

def make_closure():
    count = 0
    def closure(t, y):
        nonlocal count
        count += 1
        return -y * count
    return closure

attribute, class_attribute, closure = Counted(), CountedInClass(), make_closure()

def advance(tally):
    tally.count += 1
    return tally.count

def nested(t, y):
    return -y * advance(holder["tally"])

holder = {"tally": type("Tally", (), {"count": 0})()}

def variable(t, y):
    global calls
    calls += 1
    return -y * calls

def logs(t, y):
    log.append(t)
    return -y * len(log)

def flow(t, y):
    y = y if y.requires_grad else y.requires_grad_()
    return torch.autograd.grad(y.tanh().sum(), y, create_graph=True)[0]

to_list = lambda t, y: -y * t.tolist()
to_numpy = lambda t, y: torch.from_numpy(-y.detach().numpy() ** 2)
pure = lambda t, y: -y * (calls + 2)
"""


def without_source(name, **variables):
    namespace = {"torch": torch}
    exec(WITHOUT_SOURCE, namespace)
    namespace.update(variables)
    return namespace[name]


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
@pytest.mark.parametrize(
    "name",
    [
        "attribute",
        "class_attribute",
        "closure",
        "nested",
        "variable",
        "logs",
        "flow",
        "to_list",
        "to_numpy",
    ],
)
def test_an_impure_function_without_source_text_is_right(name):
    y0, t = double([1, 2], grad=True), double([0, 0.5, 1])
    expected, actual = (
        outcome(solver, without_source(name), y0, t, method="euler")
        for solver in (torchdiffeq.odeint, loopfuse.odeint)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def test_a_pure_function_without_source_text_is_lowered_to_kernels_once(monkeypatch):
    y0, t = double([1, 2]), double([0, 0.5, 1])
    for calls in (0, 1):
        assert_like_torchdiffeq(without_source("pure", calls=calls), y0, t, method="euler")
    monkeypatch.delattr(loopfuse._core.ode, "grid_loop")
    assert_like_torchdiffeq(without_source("pure"), y0, t, method="euler")


@pytest.mark.parametrize(
    "arguments", [{"method": "explicit_adams"}, {"options": {"norm": lambda x: x.abs().max()}}]
)
def test_other_methods_and_options_go_to_torchdiffeq(arguments):
    func, y0, t = network_problem()
    with pytest.warns(loopfuse.FallbackWarning, match="not fused") as caught:
        actual = loopfuse.odeint(func, y0, t, **arguments)
    assert caught[0].filename == __file__
    assert torch.equal(actual, torchdiffeq.odeint(func, y0, t, **arguments))


def test_without_torchdiffeq_the_error_says_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    with pytest.raises(ImportError, match="pip install torchdiffeq"):
        loopfuse.odeint(*network_problem(), method="explicit_adams")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.func, _, self.t = network_problem()

    def forward(self, y0):
        return loopfuse.odeint(self.func, y0, self.t, method="euler")


def test_a_solve_inside_a_compiled_model():
    block, y0 = Block(), network_problem()[1]
    expected = torchdiffeq.odeint(block.func, y0, block.t, method="euler")
    actual = loopfuse.compile(block, strict=True, memory="low")(y0)
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.sum(), y0)) for y in (actual, expected)), rtol=1e-10, atol=1e-10
    )


def test_the_tools_see_a_solve():
    block, y0 = Block(), network_problem()[1]
    (loop,) = loopfuse.explain(block, y0).loops
    assert (loop.fused, loop.function, loop.steps) == (True, "forward", 4)
    assert loopfuse.verify(block, y0)
    (timed,) = loopfuse.profile(block, y0).loops
    assert timed.eager.forward > 0 and timed.compiled.backward > 0
    assert block.func.nfe == 0


def test_turning_fusion_off_leaves_the_solve_to_torchdiffeq(monkeypatch):
    monkeypatch.setenv("LOOPFUSE_DISABLE", "1")
    func, y0, t = network_problem()
    actual = loopfuse.odeint(func, y0, t, options=STRICT)
    assert torch.equal(actual, torchdiffeq.odeint(func, y0, t))
