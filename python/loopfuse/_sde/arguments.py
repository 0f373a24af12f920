"""Checks the arguments of a stochastic solve, and puts them in one form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Place, Refusal
from loopfuse._solving.arguments import direction_of, warn_of_unused

Method, Noise = _core.sde.Method, _core.sde.Noise

NOISES = {noise.name.lower(): noise for noise in Noise}
_ITO, _STRATONOVICH = "ito", "stratonovich"
# Each method, and the kinds of equation that it solves.
_METHODS = {
    "euler": (Method.EULER, [_ITO]),
    "milstein": (Method.MILSTEIN, [_ITO, _STRATONOVICH]),
    "srk": (Method.SRK, [_ITO]),
    "midpoint": (Method.MIDPOINT, [_STRATONOVICH]),
    "heun": (Method.HEUN, [_STRATONOVICH]),
    "euler_heun": (Method.EULER_HEUN, [_STRATONOVICH]),
    "reversible_heun": (Method.REVERSIBLE_HEUN, [_STRATONOVICH]),
}
_UNDOES_HEUN = "adjoint_reversible_heun"
_RENAMED = {
    "f": "drift",
    "g": "diffusion",
    "h": "prior_drift",
    "g_prod": None,
    "f_and_g": "drift_and_diffusion",
    "f_and_g_prod": "drift_and_diffusion_prod",
}


@dataclass
class Request:
    """The arguments of `sdeint`, as they were given."""

    caller: Place
    sde: Any
    y0: Tensor
    ts: Any
    bm: Any
    method: str | None
    dt: Any
    adaptive: bool
    options: Mapping[str, Any]
    names: Mapping[str, str] | None
    logqp: bool
    extra: bool
    extra_solver_state: Sequence[Tensor] | None
    tolerances: dict[str, Any]  # only an adaptive solve reads them


@dataclass
class AdjointRequest:
    """The further arguments of `sdeint_adjoint`."""

    method: str | None
    adaptive: bool
    options: Mapping[str, Any]
    params: Sequence[Tensor]


def kinds_of(sde: Any) -> tuple["_core.sde.Noise", bool]:
    """Its noise, and whether it is an Itô equation."""
    for name, known in (("noise_type", NOISES), ("sde_type", (_ITO, _STRATONOVICH))):
        if not hasattr(sde, name):
            raise ValueError(f"sde needs the attribute {name}: one of {', '.join(known)}")
        if (kind := getattr(sde, name)) not in known:
            raise ValueError(f"sde.{name} must be one of {', '.join(known)}, not {kind!r}")
    return NOISES[sde.noise_type], sde.sde_type == _ITO


def functions_of(request: Request) -> dict[str, Callable[..., Any]]:
    """The equation's methods, under the names that they have unless `names` gives others."""
    names = request.names or {}
    chosen = {usual: names.get(key, usual) if key else usual for usual, key in _RENAMED.items()}
    return {
        usual: getattr(request.sde, name)
        for usual, name in chosen.items()
        if hasattr(request.sde, name)
    }


def check_state(y0: Any) -> None:
    if not isinstance(y0, Tensor) or y0.dim() != 2:
        given = f"shape {tuple(y0.shape)}" if isinstance(y0, Tensor) else type(y0).__name__
        raise ValueError(f"y0 must be a tensor of shape (batch, state), not of {given}")


def read_times(request: Request) -> tuple[Tensor, float]:
    """The times on the CPU, in the dtype in which steps add up; and the step."""
    ts, dt = request.ts, request.dt
    for name, value in {"ts": ts, "dt": dt, **request.tolerances}.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(f"{name} cannot require a gradient")
    if not isinstance(ts, Tensor):
        if not isinstance(ts, list | tuple) or not all(isinstance(t, int | float) for t in ts):
            raise ValueError("ts must be a one-dimensional tensor, or a list of numbers")
        ts = torch.tensor(ts, dtype=request.y0.dtype, device="cpu")
    if ts.dtype not in (torch.float32, torch.float64):
        raise Refusal(f"times in {ts.dtype} are not fused", "use float32 or float64")
    try:
        if direction_of(ts) < 0:
            raise ValueError("they decrease")
    except ValueError as error:
        raise ValueError(f"ts must be finite and strictly increasing: {error}") from None
    if not 0 < float(dt) < math.inf:
        raise ValueError(f"dt must be positive, but is {float(dt)}")
    dtype = torch.promote_types(ts.dtype, dt.dtype) if isinstance(dt, Tensor) else ts.dtype
    return ts.to("cpu", dtype), float(dt)


def _method_named(name: str, sde: Any, options: Mapping[str, Any]) -> "_core.sde.Method":
    if name == "log_ode":
        raise Refusal("the method log_ode is not fused", f"use one of {', '.join(_METHODS)}")
    if name not in _METHODS:
        raise ValueError(f"there is no method {name!r}; choose from {', '.join(_METHODS)}, log_ode")
    method, kinds = _METHODS[name]
    if sde.sde_type not in kinds:
        raise ValueError(f"{name} solves {kinds[0]} equations, but sde_type is {sde.sde_type}")
    if sde.noise_type == "general" and method in (Method.MILSTEIN, Method.SRK):
        raise ValueError(f"{name} takes diagonal, scalar or additive noise, but not general")
    if method is Method.MILSTEIN and options.get("grad_free") and sde.noise_type != "additive":
        return Method.MILSTEIN_WITHOUT_GRADIENTS
    return method


def method_name(request: Request) -> str:
    if request.method is not None:
        return request.method
    if request.sde.sde_type == _STRATONOVICH:
        return "midpoint"
    return "euler" if request.sde.noise_type == "general" else "srk"


def read_method(request: Request) -> "_core.sde.Method":
    method = _method_named(method_name(request), request.sde, request.options)
    warn_of_unused(
        method_name(request), request.options, ("grad_free", "strict"), request.caller.line
    )
    if request.adaptive:
        raise Refusal("adaptive steps are not fused", "use fixed steps")
    return method


def read_adjoint_method(request: Request, adjoint: AdjointRequest) -> "_core.sde.Method":
    sde, name = request.sde, adjoint.method
    is_reversible = method_name(request) == "reversible_heun"
    if adjoint.adaptive:
        raise Refusal("adaptive steps are not fused", "use fixed steps")
    if name == _UNDOES_HEUN and not is_reversible:
        raise ValueError(f'{name} needs method="reversible_heun"')
    if name == _UNDOES_HEUN or (name is None and is_reversible):
        return Method.REVERSIBLE_HEUN
    if name is None and sde.sde_type == _ITO:
        name = "milstein" if sde.noise_type == "diagonal" else "euler"
    method = _method_named(name or "midpoint", sde, adjoint.options)
    needs_diffusion = method in (
        Method.SRK,
        Method.MILSTEIN_WITHOUT_GRADIENTS,
        Method.REVERSIBLE_HEUN,
    )
    if needs_diffusion or (method is Method.MILSTEIN and sde.noise_type != "diagonal"):
        raise ValueError(f"{name} cannot solve the adjoint of this equation, with these options")
    return method
