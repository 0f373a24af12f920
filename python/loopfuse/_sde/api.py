"""`sdeint` and `sdeint_adjoint`."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from loopfuse._capture.interpreter.library import NAMED_HANDLERS
from loopfuse._errors import Refusal
from loopfuse._plan.transforms import is_transformed
from loopfuse._sde import arguments
from loopfuse._sde.adjoint import solve_with_adjoint
from loopfuse._sde.arguments import AdjointRequest, Request
from loopfuse._sde.fallback import solve_unfused
from loopfuse._sde.problem import Problem
from loopfuse._solving.entry import Solve
from loopfuse._solving.parameters import adjoint_parameters
from loopfuse._source.origins import solver_place


def _refuse_in_a_step(*args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal(
        "the step holds a stochastic solve, which runs as a loop of its own",
        "write the steps of that solve out, with `torch.randn_like` for the noise",
    )


NAMED_HANDLERS[__name__, "sdeint"] = NAMED_HANDLERS[__name__, "sdeint_adjoint"] = _refuse_in_a_step


def _solve_fused(request: Request, adjoint: AdjointRequest | None) -> Any:
    if adjoint is None:
        solution, (_, *extras) = Problem(request, None).solve()
    elif is_transformed():
        raise Refusal("under a transform, the adjoint is not fused", "call `sdeint`")
    else:
        method = arguments.read_adjoint_method(request, adjoint)
        problem = Problem(request, None if request.bm is None else method)
        solution, (*extras,) = solve_with_adjoint(problem, method, adjoint.params)
    results: list[Any] = [solution]
    if request.logqp:
        results = [solution[:, :, :-1], solution[:, :, -1].diff(dim=0)]
    if request.extra:
        results.append(tuple(extras))
    return results[0] if len(results) == 1 else tuple(results)


def _run(request: Request, adjoint: AdjointRequest | None, unused: Mapping[str, Any]) -> Any:
    if unused:
        message = f"the solver ignores the arguments {sorted(unused)}"
        warnings.warn_explicit(message, UserWarning, *request.caller.line)
    arguments.kinds_of(request.sde)
    arguments.check_state(request.y0)
    fused, unfused = (functools.partial(f, request, adjoint) for f in (_solve_fused, solve_unfused))
    return Solve(request.caller, fused, "torchsde", unfused).run(request.options)


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Tensor | Sequence[float],
    bm: Any = None,
    method: str | None = None,
    dt: float | Tensor = 1e-3,
    adaptive: bool = False,
    rtol: float | Tensor = 1e-5,
    atol: float | Tensor = 1e-4,
    dt_min: float | Tensor = 1e-5,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    **unused_kwargs: Any,
) -> Any:
    """Solve `dy = f(t, y) dt + g(t, y) dW` from `y(ts[0]) = y0` in fused kernels, as torchsde does.

    Args:
        sde: Has the methods `f` and `g`; a `noise_type` of "diagonal", "scalar", "additive" or
            "general"; and an `sde_type` of "ito" or "stratonovich".
        y0: Of shape (batch, state).
        ts: The times to report, strictly increasing.
        bm: One of torchsde's Brownian motions. Without one, noise follows `torch.manual_seed`.
        method: For Itô, euler, milstein or srk (the default, unless the noise is general). For
            Stratonovich, midpoint (the default), heun, euler_heun, milstein or reversible_heun.
        dt: The size of a step.
        adaptive: Leaves the solve to torchsde, which then reads `rtol`, `atol` and `dt_min`.
        options: `grad_free` for milstein. `strict` raises CaptureError instead of falling back.
        names: Other names for the methods, under "drift", "diffusion" and "prior_drift".
        logqp: Also return, for each interval of `ts`, the log-ratio to the prior drift `h`.
        extra: Also return the further states of reversible_heun.
        extra_solver_state: Such states to go on from.

    Returns:
        The states at `ts`, as (times, batch, state); then what `logqp` and `extra` ask for.

    Raises:
        ValueError: A shape, the times or the method does not fit the equation.
        ImportError: The solve cannot be fused, and torchsde is not installed.
    """
    request = Request(
        solver_place(sde),
        sde,
        y0,
        ts,
        bm,
        method,
        dt,
        adaptive,
        options or {},
        names,
        logqp,
        extra,
        extra_solver_state,
        {"rtol": rtol, "atol": atol, "dt_min": dt_min},
    )
    return _run(request, None, unused_kwargs)


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Tensor | Sequence[float],
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: float | Tensor = 1e-3,
    adaptive: bool = False,
    adjoint_adaptive: bool = False,
    rtol: float | Tensor = 1e-5,
    adjoint_rtol: float | Tensor = 1e-5,
    atol: float | Tensor = 1e-4,
    adjoint_atol: float | Tensor = 1e-4,
    dt_min: float | Tensor = 1e-5,
    options: Mapping[str, Any] | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    **unused_kwargs: Any,
) -> Any:
    """Like `sdeint`, but its memory grows only as the square root of the number of steps.

    With `bm`, backward solves the adjoint equation by `adjoint_method`. Without, it takes the steps
    again and gives the gradients of `sdeint`. They reach `y0` and `adjoint_params`, which default
    to the parameters of `sde`.

    Raises:
        ValueError: `sde` is no module and `adjoint_params` is missing.
    """
    params = adjoint_parameters("sde", sde, adjoint_params)
    tolerances = {"rtol": rtol, "atol": atol, "dt_min": dt_min}
    request = Request(
        solver_place(sde),
        sde,
        y0,
        ts,
        bm,
        method,
        dt,
        adaptive,
        options or {},
        names,
        logqp,
        extra,
        extra_solver_state,
        tolerances | {"adjoint_rtol": adjoint_rtol, "adjoint_atol": adjoint_atol},
    )
    adjoint = AdjointRequest(adjoint_method, adjoint_adaptive, adjoint_options or {}, params)
    return _run(request, adjoint, unused_kwargs)
