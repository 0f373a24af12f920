"""Checks the arguments of a solve, and puts them in one form."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Line, Refusal
from loopfuse._solving.arguments import OWN_OPTIONS, warn_of_unused

TABLEAUS = {tableau.name: tableau for tableau in _core.ode.tableaus()}
UNFUSED_METHODS = ("explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver")

_FIXED_OPTIONS = {"step_size", "grid_constructor", "interp", "perturb"}
_CONTROL = {
    "min_step": 0.0,
    "max_step": math.inf,
    "safety": 0.9,
    "ifactor": 10.0,
    "dfactor": 0.2,
    "max_num_steps": 2.0**31 - 1,
}
_ADAPTIVE_OPTIONS = {"first_step", "step_t", "jump_t", "dtype", *_CONTROL}

ROUNDINGS_IN_A_STIFF_STEP = 16  # measured: below that, rounding passes for error, and steps stall

Tolerance = float | Tensor


@dataclass
class Method:
    tableau: "_core.ode.Tableau"
    rtol: list[Tolerance]  # for each state
    atol: list[Tolerance]
    step_size: Any = None
    grid_constructor: Any = None
    cubic: bool = False
    perturb: bool = False
    first_step: float = math.nan
    control: dict[str, float] = field(default_factory=_CONTROL.copy)  # in the kernel's order
    step_t: list[float] = field(default_factory=list)  # on the user's clock
    jump_t: list[float] = field(default_factory=list)
    per_sample: bool = False

    def limits_steps(self) -> bool:
        return self.control["max_num_steps"] < _CONTROL["max_num_steps"]

    def has_uniform_tolerances(self) -> bool:
        are_numbers = type(self.rtol[0]) is float and type(self.atol[0]) is float
        return are_numbers and len(set(self.rtol)) == len(set(self.atol)) == 1


def check_states(y0: Any) -> list[Tensor]:
    states = list(y0) if isinstance(y0, tuple) else [y0]
    for state in states or [y0]:
        if not isinstance(state, Tensor):
            raise TypeError(
                f"y0 must be a tensor or a tuple of tensors, but found a {type(state).__name__}"
            )
    if not any(state.is_floating_point() or state.is_complex() for state in states):
        raise TypeError(f"y0 must be a floating point tensor, not {states[0].dtype}")
    return states


def _tolerance(name: str, value: Any, state: Tensor) -> Tolerance:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} cannot require a gradient")
    if isinstance(value, int | float):
        if not value >= 0:
            raise ValueError(f"{name} must not be negative, but is {value}")
        return float(value)
    tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    least = _tolerance(name, tensor.min().item(), state)
    if tensor.numel() == 1:
        return least
    if tensor.shape == (state.numel(),):
        return tensor.view(state.shape)
    try:
        return tensor.expand(state.shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to the state's "
            f"{tuple(state.shape)}"
        ) from None


def has_entries(tolerance: Any) -> bool:
    return isinstance(tolerance, Sequence) or getattr(tolerance, "ndim", 0) > 0


def _tolerances(name: str, value: Any, states: Sequence[Tensor], is_tuple: bool) -> list[Tolerance]:
    if not is_tuple:
        return [_tolerance(name, value, states[0])]
    values = list(value) if has_entries(value) else [value] * len(states)
    if len(values) != len(states):
        raise ValueError(f"{name} has {len(values)} entries, but y0 has {len(states)} tensors")
    return [_tolerance(name, *pair) for pair in zip(values, states, strict=True)]


def _reachable(rtol: Tolerance, state: Tensor) -> Tolerance:
    least = ROUNDINGS_IN_A_STIFF_STEP * torch.finfo(state.dtype).eps
    return rtol.clamp(min=least) if isinstance(rtol, Tensor) else max(rtol, least)


def smallest(tolerances: Sequence[Tolerance]) -> float:
    return min(t.min().item() if isinstance(t, Tensor) else t for t in tolerances)


def _number(name: str, value: Any, may_be_zero: bool = False) -> float:
    number = value.item() if isinstance(value, Tensor) else float(value)
    if not (number > 0 or (may_be_zero and number == 0)):
        raise ValueError(f"{name} must be positive, whichever way time runs, but is {number}")
    return float(number)


def _read_fixed_options(method: Method, options: Mapping[str, Any]) -> None:
    method.step_size = options.get("step_size")
    method.grid_constructor = options.get("grid_constructor")
    if method.step_size is not None:
        _number("step_size", method.step_size)
        if isinstance(method.step_size, Tensor):
            method.step_size = method.step_size.cpu()
        if method.grid_constructor is not None:
            raise ValueError("give either step_size or grid_constructor, not both")
    if (interp := options.get("interp", "linear")) not in ("linear", "cubic"):
        raise ValueError(f'interp must be "linear" or "cubic", not {interp!r}')
    method.cubic, method.perturb = interp == "cubic", bool(options.get("perturb"))


def _read_adaptive_options(method: Method, options: Mapping[str, Any]) -> None:
    if "norm" in options:
        raise Refusal("a custom norm is not fused", "use the default norm")
    if options.get("dtype", torch.float64) != torch.float64:
        raise Refusal("fused solvers keep time in float64", "leave out the option dtype")
    for name in _CONTROL.keys() & options.keys():
        method.control[name] = _number(
            name, options[name], may_be_zero=name in ("min_step", "dfactor")
        )
    if options.get("first_step") is not None:
        method.first_step = _number("first_step", options["first_step"], may_be_zero=True)
    for name in ("step_t", "jump_t"):
        if (times := options.get(name)) is not None:
            if isinstance(times, Tensor) and times.requires_grad and torch.is_grad_enabled():
                raise Refusal(f"{name} requires a gradient", "detach it")
            setattr(method, name, torch.as_tensor(times, dtype=torch.float64).flatten().tolist())
    if not set(method.step_t).isdisjoint(method.jump_t):
        raise ValueError("step_t and jump_t must have no time in common")
    method.per_sample = bool(options.get("per_sample"))


def torchdiffeq_knows(method: str) -> bool:
    if importlib.util.find_spec("torchdiffeq") is None:
        return False
    return method in importlib.import_module("torchdiffeq._impl.odeint").SOLVERS


def read_method(
    name: str | None,
    rtol: Any,
    atol: Any,
    options: Mapping[str, Any],
    states: Sequence[Tensor],
    is_tuple: bool,
    line: Line,
) -> Method:
    name = "dopri5" if name is None else name
    if name not in TABLEAUS and (name in UNFUSED_METHODS or torchdiffeq_knows(name)):
        raise Refusal(f"the method {name} is not fused", f"use one of {', '.join(TABLEAUS)}")
    if name not in TABLEAUS:
        known = ", ".join([*TABLEAUS, *UNFUSED_METHODS])
        raise ValueError(f"there is no method {name!r}; choose from {known}")
    is_adaptive = TABLEAUS[name].is_adaptive
    if not is_adaptive:  # it needs none, unless it is to find an event
        rtol, atol = (0.0 if tolerance is None else tolerance for tolerance in (rtol, atol))
    method = Method(
        TABLEAUS[name],
        _tolerances("rtol", rtol, states, is_tuple),
        _tolerances("atol", atol, states, is_tuple),
    )
    (_read_adaptive_options if is_adaptive else _read_fixed_options)(method, options)
    used = _ADAPTIVE_OPTIONS if is_adaptive else _FIXED_OPTIONS
    warn_of_unused(name, options, {*used, "norm", *OWN_OPTIONS}, line)
    if not method.tableau.is_explicit:
        method.rtol = [_reachable(*pair) for pair in zip(method.rtol, states, strict=True)]
    return method
