"""`sdeint` and `sdeint_adjoint`, against torchsde and against known solutions."""

import itertools
import math
import sys

import pytest
import torch
import torchsde
from torch import nn

import loopfuse
from loopfuse._sde import problem
from oracle import assert_same, mostly_large
from sde_problems import (
    CHANNELS,
    TIMES,
    WIDTH,
    Network,
    assert_like_torchsde,
    brownian,
    first_state,
    outcome,
)

STRICT = {"strict": True}
METHODS = {
    "ito": ["euler", "milstein", "srk"],
    "stratonovich": ["midpoint", "heun", "euler_heun", "milstein", "reversible_heun"],
}
CASES = [
    (noise, kind, method)
    for kind, methods in METHODS.items()
    for noise, method in itertools.product(CHANNELS, methods)
    if noise != "general" or method not in ("milstein", "srk")
]
QUICK = [
    ("diagonal", "ito", "srk"),
    ("additive", "ito", "srk"),
    ("scalar", "ito", "milstein"),
    ("general", "stratonovich", "midpoint"),
]


@pytest.mark.parametrize(("noise", "kind", "method"), mostly_large(CASES, QUICK))
def test_each_method(noise, kind, method):
    assert_like_torchsde(Network(noise, kind), method=method)


@pytest.mark.large
@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("noise", ["diagonal", "scalar", "additive"])
def test_milstein_without_gradients(noise, kind):
    assert_like_torchsde(Network(noise, kind), method="milstein", options={"grad_free": True})


ADJOINTS = [
    *((noise, kind, None, None) for noise in CHANNELS for kind in METHODS),
    *((noise, "stratonovich", "reversible_heun", None) for noise in CHANNELS),
    ("diagonal", "ito", "euler", "euler"),
    ("diagonal", "stratonovich", "heun", "milstein"),
    ("general", "stratonovich", "heun", "heun"),
    ("general", "stratonovich", "midpoint", "euler_heun"),
    ("diagonal", "stratonovich", "reversible_heun", "midpoint"),
]
QUICK_ADJOINTS = [
    ("diagonal", "ito", None, None),
    ("general", "stratonovich", "reversible_heun", None),
]


@pytest.mark.filterwarnings("ignore:.*reversible_heun")
@pytest.mark.parametrize(
    ("noise", "kind", "method", "back"), mostly_large(ADJOINTS, QUICK_ADJOINTS)
)
def test_the_adjoint_along_a_given_path(noise, kind, method, back):
    sde = Network(noise, kind)
    assert_like_torchsde(sde, "sdeint_adjoint", method=method, adjoint_method=back, extra=True)


@pytest.mark.parametrize(
    ("noise", "solver"),
    mostly_large(
        itertools.product(["diagonal", "general"], ["sdeint", "sdeint_adjoint"]),
        [("diagonal", "sdeint")],
    ),
)
def test_the_log_ratio_with_other_names(noise, solver):
    names = {"drift": "h", "prior_drift": "f"}
    assert_like_torchsde(Network(noise), solver=solver, method="euler", logqp=True, names=names)


class Joint(Network):
    def f_and_g(self, t, y):
        return super().h(t, y), super().g(t, y)


class Product(Network):
    def g_prod(self, t, y, v):
        return v.sum(1, keepdim=True) * y.cos()


class JointProduct(Product):
    def f_and_g_prod(self, t, y, v):
        return self.h(t, y), self.g_prod(t, y, v)


@pytest.mark.parametrize("kind", mostly_large([Joint, Product, JointProduct], [Product]))
def test_functions_that_take_precedence(kind):
    assert_like_torchsde(kind("general", "stratonovich"), method="heun")


@pytest.mark.large
def test_single_times_with_a_double_state():
    sde = Network()
    sde.f = sde.h  # a cosine of such a time would differ in its last bit
    assert_like_torchsde(sde, ts=torch.tensor(TIMES))


def test_segments_change_no_result(monkeypatch):
    monkeypatch.setattr(problem, "SEGMENT_BYTES", 0)
    assert_like_torchsde(Network())
    assert_like_torchsde(Network(), "sdeint_adjoint")


@pytest.mark.large
def test_going_on_from_extra_states():
    sde, options = Network("diagonal", "stratonovich"), {"method": "reversible_heun", "dt": 0.125}
    bm, y0 = brownian(WIDTH), first_state()
    whole = loopfuse.sdeint(sde, y0, [0, 0.5, 1], bm, **options)
    first, extra = loopfuse.sdeint(sde, y0, [0, 0.5], bm, extra=True, **options)
    second = loopfuse.sdeint(sde, first[-1], [0.5, 1], bm, extra_solver_state=extra, **options)
    assert_same(second, whole[1:])


def seeded(solver, sde, seed=0, **arguments):
    torch.manual_seed(seed)
    return outcome(solver, sde, **arguments)


@pytest.mark.parametrize(
    ("kind", "method"),
    mostly_large([("ito", "srk"), ("stratonovich", "reversible_heun")], [("ito", "srk")]),
)
def test_without_a_path_the_adjoint_gives_the_gradients_of_the_steps(monkeypatch, kind, method):
    monkeypatch.setattr(problem, "SEGMENT_BYTES", 0)
    sde, arguments = Network("diagonal", kind), {"method": method, "options": STRICT, "extra": True}
    expected, state = seeded(loopfuse.sdeint, sde, **arguments), torch.get_rng_state()
    assert_same(seeded(loopfuse.sdeint_adjoint, sde, **arguments), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(seeded(loopfuse.sdeint, sde, 1, **arguments)[0][0], expected[0][0])


def test_the_adjoint_keeps_a_root_of_the_steps(monkeypatch):
    def saved_bytes(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t, lambda t: t
        ):
            loopfuse.sdeint_adjoint(Network(), first_state(), [0, 1], dt=1 / steps)
        return sum(sizes)

    monkeypatch.setattr(problem, "SEGMENT_BYTES", 0)
    assert saved_bytes(64) < saved_bytes(1024) <= 4 * saved_bytes(64)


@pytest.mark.large
@pytest.mark.parametrize("has_path", [False, True])
def test_a_context_among_the_adjoints_parameters(has_path):
    class Driven(Network):
        def f(self, t, y):
            return super().f(t, y) + self.context[(t * 4).long()] * self.unlisted

    sde, source = Driven(), torch.randn(3, WIDTH, dtype=torch.float64, requires_grad=True)
    sde.context, sde.unlisted = source.tanh(), torch.ones(WIDTH).double().requires_grad_()
    arguments = {"leaves": [source, sde.unlisted], "method": "euler"}
    params = (sde.context, *sde.parameters())
    if has_path:
        assert_like_torchsde(sde, "sdeint_adjoint", adjoint_params=params, **arguments)
        return
    *found, unlisted = seeded(loopfuse.sdeint_adjoint, sde, adjoint_params=params, **arguments)[1]
    assert_same(found, [*seeded(loopfuse.sdeint, sde, **arguments)[1][:-1]])
    assert not unlisted.any()


class Growth(nn.Module):
    """Geometric Brownian motion, whose solution is known."""

    noise_type, rate, spread = "diagonal", 0.4, 0.8

    def __init__(self, sde_type):
        super().__init__()
        self.sde_type = sde_type

    def f(self, t, y):
        return (self.rate + (self.spread**2 / 2 if self.sde_type == "ito" else 0)) * y

    def g(self, t, y):
        return self.spread * y


ORDERS = [
    ("ito", "euler", 0.5),
    ("ito", "milstein", 1),
    ("ito", "srk", 1.5),
    *(("stratonovich", method, 1) for method in METHODS["stratonovich"][:4]),
]


@pytest.mark.parametrize(("kind", "method", "order"), mostly_large(ORDERS, [("ito", "srk", 1.5)]))
def test_strong_order(kind, method, order):
    sde, y0 = Growth(kind), torch.ones(2000, 1, dtype=torch.float64)
    bm = torchsde.BrownianInterval(
        0.0, 1.0, y0.shape, y0.dtype, entropy=0, levy_area_approximation="space-time"
    )
    exact = torch.exp(sde.rate + sde.spread * bm(0.0, 1.0))
    coarse, fine = (
        (loopfuse.sdeint(sde, y0, [0, 1], bm, method, dt, options=STRICT)[-1] - exact).abs().mean()
        for dt in (2**-4, 2**-8)
    )
    assert math.log2(coarse / fine) / 4 == pytest.approx(order, abs=0.12)


def test_drawn_noise_has_the_law_of_brownian_motion():
    class Integrated:
        noise_type, sde_type = "additive", "ito"

        def f(self, t, y):
            return torch.stack([0 * y[:, 0], y[:, 0]], 1)

        def g(self, t, y):
            return torch.tensor([[1.0], [0.0]]).expand(len(y), 2, 1)

    # One step of srk is exact for the motion and its integral.
    torch.manual_seed(0)
    ends = loopfuse.sdeint(Integrated(), torch.zeros(200_000, 2), [0, 2], dt=2, options=STRICT)[-1]
    torch.testing.assert_close(ends.T.cov(), torch.tensor([[2, 2], [2, 8 / 3]]), rtol=0.02, atol=0)


@pytest.mark.large
def test_a_function_that_branches_and_takes_a_gradient():
    class Langevin(Network):
        def f(self, t, y):
            with torch.enable_grad():
                y = y if y.requires_grad else y.detach().requires_grad_()
                energy = self.layer(y).cos().sum()
                (force,) = torch.autograd.grad(energy, y, create_graph=True)
            return -force if 0.2 < t < 0.4 else force

    assert_like_torchsde(Langevin(), method="euler")


@pytest.mark.parametrize("arguments", [{"adaptive": True}, {"method": "log_ode"}])
def test_the_rest_goes_to_torchsde_and_follows_the_seed(arguments):
    sde = Network("diagonal", "stratonovich")
    with pytest.warns(loopfuse.FallbackWarning, match="the solve of Network"):
        first, second = (seeded(loopfuse.sdeint, sde, **arguments) for _ in range(2))
    assert_same(first, second)


def test_without_torchsde_the_error_says_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsde", None)
    with pytest.raises(ImportError, match="pip install torchsde"):
        loopfuse.sdeint(Network(), first_state(), TIMES, adaptive=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "rk4"}, "no method 'rk4'"),
        ({"method": "heun"}, "solves stratonovich"),
        ({"ts": [0.2, 0.1]}, "strictly increasing"),
        ({"ts": torch.ones(2, requires_grad=True)}, "cannot require a gradient"),
        ({"dt": 0}, "must be positive"),
        ({"dt": 1e-12}, "at most"),
        ({"y0": torch.zeros(3)}, r"shape \(batch, state\)"),
        ({"bm": brownian(2)}, "2 channels"),
        ({"names": {"drift": "missing"}}, "must define f and g"),
        ({"sde": object()}, "noise_type"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        loopfuse.sdeint(**{"sde": Network(), "y0": first_state(), "ts": TIMES} | arguments)


def test_a_refused_function_has_had_no_effect():
    class Dropping(Network):
        def f(self, t, y):
            return nn.functional.dropout(super().f(t, y))

    sde, results = Dropping("diagonal", "ito"), []
    with pytest.warns(loopfuse.FallbackWarning, match="draws random numbers"):
        for library in (loopfuse, torchsde):
            bm = torchsde.BrownianInterval(0.0, 1.0, (2, WIDTH), torch.float64, entropy=1)
            torch.manual_seed(0)
            y0 = torch.ones(2, WIDTH, dtype=torch.float64)
            results.append(library.sdeint(sde, y0, [0.0, 1.0], bm, "euler", dt=0.1))
    assert_same(*results)
