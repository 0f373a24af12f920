"""Leaves to torchsde what does not fuse."""

from typing import Any

import torch

from loopfuse._sde.arguments import AdjointRequest, Request, method_name
from loopfuse._sde.problem import count_noises
from loopfuse._solving.arguments import without_own

_LEVY_AREAS = {"srk": "space-time", "log_ode": "foster"}


def _seeded_motion(request: Request, torchsde: Any) -> Any:
    """torchsde's own would follow NumPy's seed, and not PyTorch's."""
    y0 = request.y0
    ts = request.ts if isinstance(request.ts, torch.Tensor) else y0.new_tensor(request.ts)
    return torchsde.BrownianInterval(
        ts[0],
        ts[-1],
        size=(len(y0), count_noises(request, ts[0])),
        dtype=y0.dtype,
        device=y0.device,
        entropy=int(torch.randint(2**31 - 1, (), device="cpu")),
        levy_area_approximation=_LEVY_AREAS.get(method_name(request), "none"),
    )


def solve_unfused(request: Request, adjoint: AdjointRequest | None, torchsde: Any) -> Any:
    arguments = request.tolerances | {
        "bm": _seeded_motion(request, torchsde) if request.bm is None else request.bm,
        "method": request.method,
        "dt": request.dt,
        "adaptive": request.adaptive,
        "options": without_own(request.options),
        "names": request.names,
        "logqp": request.logqp,
        "extra": request.extra,
        "extra_solver_state": request.extra_solver_state,
    }
    if adjoint is None:
        return torchsde.sdeint(request.sde, request.y0, request.ts, **arguments)
    return torchsde.sdeint_adjoint(
        request.sde,
        request.y0,
        request.ts,
        adjoint_method=adjoint.method,
        adjoint_adaptive=adjoint.adaptive,
        adjoint_options=without_own(adjoint.options),
        adjoint_params=adjoint.params,
        **arguments,
    )
