"""`scan` and `odeint` under the transforms."""

import pytest
import torch

import loopfuse
from op_cases import fused_scan, python_scan
from oracle import fallbacks, randn
from transforms import TRANSFORMS, assert_transform_fuses

TIMES = torch.linspace(0, 1, 9, dtype=torch.float64)


def slope(w):
    return lambda t, y: torch.tanh(y @ w) * t.cos()


def by_hand(y, w, times=TIMES):
    """The midpoint method. torchdiffeq cannot run under vmap."""
    f, ys = slope(w), [y]
    for t, dt in zip(times, times.diff(), strict=False):
        ys.append(ys[-1] + dt * f(t + dt / 2, ys[-1] + dt / 2 * f(t, ys[-1])))
    return (torch.stack(ys),)


def solver(method, **options):
    def solve(y, w):
        chosen = {"strict": True, **options}
        tolerances = {"rtol": 1e-10, "atol": 1e-11}
        return (loopfuse.odeint(slope(w), y, TIMES, method=method, options=chosen, **tolerances),)

    return solve


def start():
    torch.manual_seed(0)
    return randn(2, 3, grad=False), randn(3, 3, grad=False)


@pytest.mark.parametrize("name", ["jacfwd", "per_sample_gradients"])
def test_scan(name):
    def with_scan(scan):
        def loop(xs, w):
            last, (states,) = scan(lambda h, x: (torch.tanh(h @ w + x), (h,)), xs[0], xs)
            return last, states

        return loop

    xs = randn(6, 2, 3, grad=False), start()[1]
    assert_transform_fuses(name, with_scan(python_scan), with_scan(fused_scan), xs)


@pytest.mark.parametrize("name", ["jvp", "penalty", "hessian", "backward_of_vmap"])
def test_fixed_steps(name):
    assert_transform_fuses(name, by_hand, solver("midpoint"), start())


def test_steps_between_the_times():
    def finer(y, w):
        return (by_hand(y, w, torch.linspace(0, 1, 17, dtype=torch.float64))[0][::2],)

    assert_transform_fuses("jacfwd", finer, solver("midpoint", step_size=1 / 16), start())


@pytest.mark.parametrize("name", ["duals", "jvp_of_grad"])
def test_adaptive_steps_agree_with_fine_fixed_ones(name):
    before = loopfuse.stats().eager_steps
    found, expected = (
        TRANSFORMS[name](solve, start())
        for solve in (solver("dopri5"), solver("rk4", step_size=1 / 512))
    )
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)
    assert loopfuse.stats().eager_steps == before


def test_members_cannot_choose_their_own_steps():
    with fallbacks(), pytest.raises(loopfuse.CaptureError, match="steps of its own"):
        TRANSFORMS["vmap_of_the_first"](solver("dopri5"), start())
