"""Leaves to torchdiffeq what does not fuse."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from loopfuse._errors import Line, Place
from loopfuse._ode.arguments import torchdiffeq_knows
from loopfuse._ode.problem import AdjointRequest, Request
from loopfuse._reports import backward_refusal, describe, report
from loopfuse._solving.arguments import without_own
from loopfuse._solving.entry import library_named

_OWN_METHODS = ("tsit5", "rodas4")


def missing_feature(request: Request, adjoint: AdjointRequest | None) -> str:
    """What the request uses that torchdiffeq lacks, if anything."""
    for method in (request.method, adjoint and adjoint.method):
        if method in _OWN_METHODS and not torchdiffeq_knows(str(method)):
            return str(method)
    return "per_sample" if request.options.get("per_sample") else ""


def solve_unfused(request: Request, adjoint: AdjointRequest | None, torchdiffeq: Any) -> Any:
    arguments = {
        "rtol": request.rtol,
        "atol": request.atol,
        "method": request.method,
        "options": without_own(request.options),
    }
    if request.is_dense:
        return torchdiffeq.odeint_dense(request.func, request.y0, *request.t, **arguments)
    arguments["event_fn"] = request.event_fn
    if adjoint is None:
        return torchdiffeq.odeint(request.func, request.y0, request.t, **arguments)
    return torchdiffeq.odeint_adjoint(
        request.func,
        request.y0,
        request.t,
        adjoint_rtol=adjoint.rtol,
        adjoint_atol=adjoint.atol,
        adjoint_method=adjoint.method,
        adjoint_options=without_own(adjoint.options),
        adjoint_params=adjoint.params,
        **arguments,
    )


def solve_adjoint_unfused(
    func: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    states: Sequence[Tensor],
    times: Tensor,
    adjoint: AdjointRequest,
    line: Line,
    cause: str,
) -> list[Tensor]:
    """The last states of an adjoint equation whose kernel has failed, after forward was fused."""
    place, refusal = Place(line, "odeint_adjoint"), backward_refusal(cause)
    torchdiffeq = library_named("torchdiffeq", describe(place, refusal))
    report(place, refusal)
    options = without_own(adjoint.options)
    options.pop("norm", None)  # the default is stricter than the seminorm
    solution = torchdiffeq.odeint(
        func,
        tuple(states),
        times,
        rtol=adjoint.rtol,
        atol=adjoint.atol,
        method="dopri5" if adjoint.method == "tsit5" else adjoint.method,
        options=options,
    )
    return [values[-1] for values in solution]
