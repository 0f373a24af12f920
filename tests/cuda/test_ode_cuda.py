"""The solvers' CUDA kernels against torchdiffeq: on the emulator, or on a GPU."""

import pytest
import torch
import torchdiffeq

import loopfuse
from loopfuse._ode import dense
from loopfuse._ode.grid import GridLoop
from loopfuse._ode.search import SearchLoop
from ode_problems import assert_like_torchdiffeq, double, network_problem, outcome
from oracle import assert_same, mostly_large
from sde_problems import Network, assert_like_torchsde

pytest_plugins = ["cuda_fixtures"]

ADAPTIVE = {"method": "adaptive_heun", "rtol": 1e-3, "atol": 1e-4, "options": {"first_step": 0.5}}


@pytest.mark.parametrize("backwards", [False, True])
def test_fixed_steps(device, backwards):
    options = {"step_size": 0.125}
    assert_like_torchdiffeq(*network_problem(backwards), method="euler", options=options)


def test_adaptive_steps(device):
    assert_like_torchdiffeq(*network_problem(), **ADAPTIVE)


def test_the_adjoint(device, monkeypatch):
    monkeypatch.setattr(dense, "BATCH_BYTES", 2000)  # a few steps
    assert_like_torchdiffeq(*network_problem(), solver="odeint_adjoint", **ADAPTIVE)


def test_an_event(device):
    func, y0, t = network_problem()
    with torch.no_grad():
        assert_like_torchdiffeq(
            func,
            y0,
            t[:2],
            event_fn=lambda t, y: y.square().mean() - 0.6 * t,
            **ADAPTIVE | {"atol": 1e-12},
        )


def test_per_sample_is_refused(emulator):
    with pytest.raises(loopfuse.CaptureError, match="per_sample is not fused on a GPU"):
        loopfuse.odeint(
            lambda t, y: -y, double([1, 2]), double([0, 1]), options={"per_sample": True}
        )


def spoil_first_results(monkeypatch, kind, position):
    forward = kind.forward

    def spoilt(self, *arguments):
        results = forward(self, *arguments)
        results[position].mul_(1.001)
        return results

    monkeypatch.setattr(kind, "forward", spoilt)


@pytest.mark.parametrize(
    ("kind", "position", "arguments"),
    [
        (GridLoop, 1, {"method": "euler", "options": {"step_size": 0.125}}),
        (SearchLoop, 1, ADAPTIVE),
    ],
)
def test_a_wrong_kernel_leaves_the_solve_to_torchdiffeq(
    emulator, monkeypatch, kind, position, arguments
):
    spoil_first_results(monkeypatch, kind, position)
    with pytest.warns(loopfuse.FallbackWarning, match="values differ"):
        actual = outcome(loopfuse.odeint, *network_problem(), **arguments)
    assert_same(actual, outcome(torchdiffeq.odeint, *network_problem(), **arguments))


@pytest.mark.parametrize(
    ("solver", "arguments"),
    [
        ("odeint", {"method": "euler", "options": {"step_size": 0.125}}),
        ("odeint_adjoint", ADAPTIVE),
    ],
)
def test_a_backward_that_fails_runs_in_pytorch(emulator, monkeypatch, solver, arguments):
    func, y0, t = network_problem()
    leaves = [y0, t, *func.parameters()]
    actual, expected = (
        getattr(library, solver)(func, y0, t, **arguments).square().sum()
        for library in (loopfuse, torchdiffeq)
    )
    monkeypatch.setenv("FAKE_CUDA_FAULT", "launch")
    with pytest.warns(loopfuse.FallbackWarning, match="backward.*could not launch"):
        gradients = torch.autograd.grad(actual, leaves)
    assert_same(gradients, torch.autograd.grad(expected, leaves))


@pytest.mark.large
def test_a_stiff_method(device):
    arguments = {"rtol": 1e-8, "atol": 1e-9}
    actual = outcome(loopfuse.odeint, *network_problem(), method="rodas4", **arguments)
    expected = outcome(torchdiffeq.odeint, *network_problem(), **arguments)
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("solver", mostly_large(["sdeint", "sdeint_adjoint"], ["sdeint"]))
def test_a_stochastic_solve(device, solver):
    assert_like_torchsde(Network(), solver, method="euler")
