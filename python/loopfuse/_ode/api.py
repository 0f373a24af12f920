"""`odeint`, `odeint_adjoint`, `odeint_dense` and `odeint_event`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._ode import inline
from loopfuse._ode.adjoint import solve_with_adjoint
from loopfuse._ode.events import follow_event
from loopfuse._ode.fallback import missing_feature, solve_unfused
from loopfuse._ode.problem import AdjointRequest, Problem, Request
from loopfuse._ode.short import solve_if_short
from loopfuse._plan.transforms import is_transformed
from loopfuse._solving.entry import Solve
from loopfuse._solving.parameters import adjoint_parameters
from loopfuse._source.origins import solver_place

State = Tensor | tuple[Tensor, ...]

inline.teach_the_recorder()


def _solve_fused(request: Request, adjoint: AdjointRequest | None) -> Any:
    if is_transformed() and (adjoint is not None or request.event_fn is not None):
        raise Refusal(
            "under a transform, the adjoint and events are not fused",
            "call `odeint` without an event, or differentiate with `backward`",
        )
    problem = Problem(request)
    if request.is_dense:
        return problem.solve_densely()
    if adjoint is None:
        event_time, solution = problem.solve()
    else:
        event_time, solution = solve_with_adjoint(problem, adjoint)
    packed = problem.packed(solution)
    return packed if event_time is None else (event_time.to(problem.device), packed)


def _run(request: Request, adjoint: AdjointRequest | None = None) -> Any:
    if not callable(request.func):
        raise TypeError(f"func must be callable, not a {type(request.func).__name__}")
    fused, unfused, lacks = (
        functools.partial(function, request, adjoint)
        for function in (_solve_fused, solve_unfused, missing_feature)
    )
    return Solve(request.caller, fused, "torchdiffeq", unfused, lacks).run(request.options)


def odeint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Callable[..., Tensor] | None = None,
) -> Any:
    """Solve `dy/dt = func(t, y)` from `y(t[0]) = y0` in fused kernels, as torchdiffeq does.

    Args:
        func: Gives the derivative from a 0-d time and the state. Gradients reach the tensors and
            modules that it uses. It may count its calls in a Python integer.
        y0: A tensor, or a tuple of tensors.
        t: The times to report, strictly increasing or decreasing.
        rtol: Relative tolerance of adaptive methods: a number, a tensor that broadcasts to the
            state, or for a tuple state one of those per tensor.
        atol: Absolute tolerance, likewise.
        method: dopri5 (the default), tsit5, dopri8, bosh3, fehlberg2 or adaptive_heun; rodas4
            for a stiff equation; or with fixed steps euler, midpoint, heun2, heun3 or rk4.
        options: torchdiffeq's, and two more. `per_sample` gives each batch row its own steps.
            `strict` raises CaptureError instead of falling back to torchdiffeq.
        event_fn: If given, solve from `t[0]` towards and beyond `t[1]`, until an element of
            `event_fn(t, y)` changes sign.

    Returns:
        The states at `t`, along a new first axis. With `event_fn`, the event's time, and the states
        at the start and at the event.

    Raises:
        TypeError: `y0` or `t` is no floating point tensor.
        ValueError: `t` is not monotonic, or the method or an option is invalid.
        RuntimeError: An adaptive solve underflowed, met NaN or took too many steps.
        ImportError: The solve cannot be fused, and torchdiffeq is not installed.
    """
    options = dict(options or {})
    if event_fn is None and (solution := solve_if_short(func, y0, t, method, options)) is not None:
        return solution
    return _run(Request(solver_place(func), func, y0, t, rtol, atol, method, options, event_fn))


def odeint_adjoint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """Like `odeint`, but backward solves the adjoint equation, and so stores no steps.

    The arguments named `adjoint_` configure that solve, and default to the forward ones.
    `adjoint_options={"norm": "seminorm"}` leaves the parameters' gradients out of its error.
    Gradients reach `y0`, `t` and `adjoint_params`, which default to the parameters of `func`.

    Raises:
        ValueError: `func` is no module and `adjoint_params` is missing; or the two methods differ,
            and there are `options` but no `adjoint_options`.
    """
    params = adjoint_parameters("func", func, adjoint_params)
    caller, options = solver_place(func), dict(options or {})
    if not torch.is_grad_enabled():
        arguments = {"rtol": rtol, "atol": atol, "method": method, "options": options}
        return odeint(func, y0, t, event_fn=event_fn, **arguments)
    request = Request(caller, func, y0, t, rtol, atol, method, options, event_fn)
    if adjoint_options is None:
        if adjoint_method not in (None, method) and request.options.keys() - {"strict"}:
            raise ValueError("adjoint_method differs from method, so give adjoint_options as well")
        adjoint_options = {key: value for key, value in request.options.items() if key != "norm"}
    adjoint = AdjointRequest(
        rtol if adjoint_rtol is None else adjoint_rtol,
        atol if adjoint_atol is None else adjoint_atol,
        method if adjoint_method is None else adjoint_method,
        adjoint_options,
        params,
    )
    return _run(request, adjoint)


def odeint_dense(
    func: Callable[..., Any],
    y0: State,
    t0: Tensor | float,
    t1: Tensor | float,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[[Any], Any]:
    """Solve from `t0` to `t1` with an adaptive method. The other arguments are those of `odeint`.

    Returns:
        The solution, as a differentiable function of a time or a tensor of times. Their axes come
        first in its result. It raises ValueError for a time outside the interval.
    """
    dtype = t0.dtype if isinstance(t0, Tensor) and t0.is_floating_point() else torch.float64
    t = torch.stack([torch.as_tensor(time, dtype=dtype).cpu().reshape(()) for time in (t0, t1)])
    caller, options = solver_place(func), dict(options or {})
    solution: Callable[[Any], Any] = _run(
        Request(caller, func, y0, t, rtol, atol, method, options, None, is_dense=True)
    )
    return solution


def odeint_event(
    func: Callable[..., Any],
    y0: State,
    t0: Tensor,
    *,
    event_fn: Callable[..., Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> tuple[Tensor, State]:
    """Solve from `t0` until an element of `event_fn(t, y)` changes sign.

    Unlike with `odeint(..., event_fn=...)`, gradients take account of the event's time moving.
    `odeint_interface` may be `odeint_adjoint`, and is given the remaining arguments.

    Returns:
        The event's time, and the states at `t0` and at the event, along a new first axis.
    """
    if not isinstance(t0, Tensor) or t0.numel() != 1:
        raise TypeError("t0 must be a tensor with one element")
    start = t0.reshape(())
    # Only its side of the start matters, and a fixed distance would be lost on a large start.
    later = start.detach() + (-1 if reverse_time else 1) * (1 + start.detach().abs())
    time, solution = odeint_interface(
        func, y0, torch.stack([start, later]), event_fn=event_fn, **kwargs
    )
    if not torch.is_grad_enabled():
        return time, solution
    is_tuple = isinstance(y0, tuple)
    with torch.no_grad():
        signs = event_fn(start, y0).sign()

    def margin(t: Tensor, states: Sequence[Tensor]) -> Tensor:
        return torch.min(event_fn(t, tuple(states) if is_tuple else states[0]) * signs)

    def slope(t: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        if not is_tuple:
            return [func(t, states[0])]
        return [k.reshape(y.shape) for k, y in zip(func(t, tuple(states)), states, strict=True)]

    if not signs.all():
        return time, solution  # the event is the start itself
    blocks = solution if is_tuple else (solution,)
    time, last = follow_event(slope, margin, time, [block[-1] for block in blocks])
    moved = tuple(torch.stack([block[0], end]) for block, end in zip(blocks, last, strict=True))
    return time, moved if is_tuple else moved[0]
