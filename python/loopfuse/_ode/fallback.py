"""Leaves to torchdiffeq what does not fuse."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from loopfuse._errors import CaptureError, Line, Place, RecordingRaised, Refusal
from loopfuse._ode.arguments import OWN_OPTIONS
from loopfuse._ode.problem import AdjointRequest, Request
from loopfuse._reports import backward_refusal, describe, report
from loopfuse._session import current


def _torchdiffeq(why: str) -> Any:
    try:
        return importlib.import_module("torchdiffeq")
    except ImportError:
        raise ImportError(f"{why}\nThat needs torchdiffeq: pip install torchdiffeq") from None


def _missing_feature(request: Request, adjoint: AdjointRequest | None) -> str:
    """What the request uses that torchdiffeq lacks, if anything."""
    if "tsit5" in (request.method, adjoint and adjoint.method):
        return "tsit5"
    return "per_sample" if request.options.get("per_sample") else ""


def _without_own(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in OWN_OPTIONS}


def can_solve_unfused(request: Request, adjoint: AdjointRequest | None) -> bool:
    is_installed = importlib.util.find_spec("torchdiffeq") is not None
    return is_installed and not _missing_feature(request, adjoint)


def solve_unfused(request: Request, adjoint: AdjointRequest | None, refusal: Refusal | None) -> Any:
    """Without a refusal, the user has turned fusion off and needs no warning."""
    why = describe(request.caller, refusal) if refusal else "fusion is turned off."
    if feature := _missing_feature(request, adjoint):
        raise CaptureError(f"{why}\ntorchdiffeq cannot take over, since it has no {feature}.")
    if isinstance(refusal, RecordingRaised):
        solution = _call(_torchdiffeq(why), request, adjoint)  # raises, if the function is at fault
        report(request.caller, refusal.as_bug())
        return solution
    if refusal is not None:
        if not current.options.strict:
            _torchdiffeq(why)  # before a warning that promises results
        report(request.caller, refusal)
    return _call(_torchdiffeq(why), request, adjoint)


def _call(torchdiffeq: Any, request: Request, adjoint: AdjointRequest | None) -> Any:
    arguments = {
        "rtol": request.rtol,
        "atol": request.atol,
        "method": request.method,
        "options": _without_own(request.options),
        "event_fn": request.event_fn,
    }
    if adjoint is None:
        return torchdiffeq.odeint(request.func, request.y0, request.t, **arguments)
    return torchdiffeq.odeint_adjoint(
        request.func,
        request.y0,
        request.t,
        adjoint_rtol=adjoint.rtol,
        adjoint_atol=adjoint.atol,
        adjoint_method=adjoint.method,
        adjoint_options=_without_own(adjoint.options),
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
    torchdiffeq = _torchdiffeq(describe(place, refusal))
    report(place, refusal)
    options = _without_own(adjoint.options)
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
