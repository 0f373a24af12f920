"""rodas4 beside SciPy's Radau and diffrax's Kvaerno5, at equal accuracy"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp

import loopfuse
from options import Options
from stiff_problems import STIFF, Stiff
from table import ABSENT, Table, milliseconds, speed_up, verdict
from timing import Call, race

GOALS = (1e-4, 1e-7)
OUTPUTS = 8
Solver = Callable[[float], Any]  # takes rtol


def by_loopfuse(problem: Stiff, times: Any) -> Solver:
    y0, t = torch.tensor(problem.start, dtype=torch.float64), torch.tensor(times)

    def slopes(t: torch.Tensor, y: torch.Tensor) -> Any:
        return problem.slopes(torch.stack, y)

    return lambda rtol: loopfuse.odeint(
        slopes, y0, t, rtol=rtol, atol=rtol * problem.floor, method="rodas4"
    ).numpy()


def by_scipy(problem: Stiff, times: Any) -> Solver:
    def slopes(t: float, y: Any) -> Any:
        return problem.slopes(np.array, y)

    span = 0, problem.end
    return lambda rtol: (
        solve_ivp(
            slopes, span, problem.start, "Radau", times, rtol=rtol, atol=rtol * problem.floor
        ).y.T
    )


def by_diffrax(problem: Stiff, times: Any) -> Solver:
    import diffrax  # JAX takes a second to import
    import jax

    @jax.jit
    def solve(rtol: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: problem.slopes(jax.numpy.stack, y)),
            diffrax.Kvaerno5(),
            0.0,
            problem.end,
            None,
            jax.numpy.array(problem.start),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol, rtol * problem.floor),
            max_steps=100_000,
            throw=False,
        ).ys

    def in_float64(rtol: float) -> Any:
        with jax.enable_x64():
            return np.asarray(solve(rtol))

    return in_float64


def at_accuracy(solver: Solver, exact: Any, floor: float, goal: float) -> Call | None:
    """With the loosest tolerance, by factors of about three, whose worst error is within `goal`."""
    for rtol in np.logspace(-2, -12, 21).tolist():
        if (np.abs(solver(rtol) - exact) / (np.abs(exact) + floor)).max() <= goal:
            return lambda rtol=rtol: solver(rtol)
    return None


def run(options: Options) -> None:
    peers = ("Radau", "Kvaerno5")
    table = Table(
        "problem",
        "error",
        "fused ms",
        *(f"over {peer}" for peer in peers),
        *(title.ljust(20) for title in ("floor", "second floor")),
    )
    for name, problem in STIFF.items():
        times = np.linspace(0, problem.end, OUTPUTS)
        solvers = {"fused": by_loopfuse(problem, times), "Radau": by_scipy(problem, times)}
        exact = solvers["Radau"](1e-12)
        if "jax" in options.against:
            solvers["Kvaerno5"] = by_diffrax(problem, times)
        for goal in GOALS:
            calls = {who: at_accuracy(s, exact, problem.floor, goal) for who, s in solvers.items()}
            found = race({who: call for who, call in calls.items() if call}, options.rounds)
            table.add(
                name,
                f"{goal:.0e}",
                milliseconds(found["fused"]),
                *(speed_up(found, peer) for peer in peers),
                *(verdict(found, peer, 1) if peer in found else ABSENT for peer in peers),
            )
