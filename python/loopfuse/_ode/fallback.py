"""What torchdiffeq does for loopfuse: solves that do not fuse, and second derivatives."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import CaptureError, Line, Refusal
from loopfuse._launch.driver import report_fallback
from loopfuse._ode.adjoint import AdjointRequest
from loopfuse._ode.arguments import OWN_OPTIONS
from loopfuse._ode.capture import Captured
from loopfuse._ode.kernel import is_plain_backward, needs_gradient
from loopfuse._ode.problem import Problem, Request
from loopfuse._session import current
from loopfuse._site import describe_fallback

_warned: set[Line] = set()


def _torchdiffeq(why: str) -> Any:
    try:
        return importlib.import_module("torchdiffeq")
    except ImportError:
        raise ImportError(f"{why}\nThat needs torchdiffeq: pip install torchdiffeq") from None


def _missing_feature(request: Request, adjoint: AdjointRequest | None = None) -> str:
    """What the request uses that torchdiffeq lacks, if anything."""
    if "tsit5" in (request.method, adjoint and adjoint.method):
        return "tsit5"
    return "per_sample" if request.options.get("per_sample") else ""


def _without_own(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in OWN_OPTIONS}


def solve_unfused(request: Request, adjoint: AdjointRequest | None, refusal: Refusal | None) -> Any:
    """Without a refusal, the user has turned fusion off and needs no warning."""
    line, function = request.caller.line, request.caller.function
    why = describe_fallback(function, line, refusal) if refusal else "fusion is turned off."
    if feature := _missing_feature(request, adjoint):
        raise CaptureError(f"{why}\ntorchdiffeq cannot take over, since it has no {feature}.")
    if refusal is not None:
        if not current.options.strict:
            _torchdiffeq(why)  # before a warning that promises results
        report_fallback(function, line, refusal, line in _warned)
        if current.observer is None:
            _warned.add(line)
    return _call(_torchdiffeq(why), request, adjoint)


def _call(torchdiffeq: Any, request: Request, adjoint: AdjointRequest | None = None) -> Any:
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


def _solve_again(request: Request, captured: Captured, inputs: Sequence[Tensor]) -> list[Tensor]:
    """From the recording, since the user's function may have changed by now."""
    split = len(inputs) - len(captured.parameters)
    t, states, parameters = inputs[0], inputs[1:split], inputs[split:]
    torchdiffeq = _torchdiffeq(
        "the gradient of odeint is batched, or is being differentiated again."
    )
    if isinstance(request.y0, tuple):
        request = replace(
            request, func=lambda t, y: captured.evaluate(t, y, parameters), y0=tuple(states), t=t
        )
        return list(_call(torchdiffeq, request))
    request = replace(
        request, func=lambda t, y: captured.evaluate(t, [y], parameters)[0], y0=states[0], t=t
    )
    return [_call(torchdiffeq, request)]


class _TwiceDifferentiable(torch.autograd.Function):
    """Hands gradients on to the kernels, unless they are batched or to be differentiated."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.request, ctx.captured, ctx.count = (
            problem.request,
            problem.captured,
            len(problem.states),
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[ctx.count :])
        return tuple(values.detach() for values in tensors[: ctx.count])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1 + ctx.count :]
        if is_plain_backward(*given):
            return None, *given, *[None] * len(needed)
        with torch.enable_grad():
            # A view of each, or an input that depends on another would be counted twice.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            solution = _solve_again(ctx.request, ctx.captured, inputs)
        used = [(y, g) for y, g in zip(solution, given, strict=True) if g is not None]
        found = iter(
            torch.autograd.grad(
                [values for values, _ in used],
                [tensor for tensor, needs in zip(inputs, needed, strict=True) if needs],
                [gradient for _, gradient in used],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, *[None] * ctx.count, *(next(found) if needs else None for needs in needed)


def allow_second_derivative(problem: Problem, solution: list[Tensor]) -> list[Tensor]:
    request, method = problem.request, problem.method
    has_own_grid = method.grid_constructor is not None or isinstance(method.step_size, Tensor)
    if request.event_fn or has_own_grid or _missing_feature(request):
        return solution
    if not needs_gradient(*solution):
        return solution
    inputs = [request.t, *problem.states, *problem.system.parameters]
    return list(_TwiceDifferentiable.apply(problem, *solution, *inputs))
