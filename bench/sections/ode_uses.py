"""Flows, and solves inside a loop, beside torchdiffeq"""

import warnings
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

import loopfuse
from options import Options
from sections.ode import TOLERANCES, torch_call
from table import FLOOR, Table, milliseconds, speed_up, verdict
from timing import Call, race


class Flow(nn.Module):
    """A continuous normalising flow in the plane, with the exact trace of its Jacobian."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        hidden = [nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = state[0].requires_grad_()
            dz = self.layers(z)
            rows = [torch.autograd.grad(dz[:, i].sum(), z, create_graph=True)[0] for i in range(2)]
        return dz, -(rows[0][:, 0] + rows[1][:, 1])


class OdeRnn(nn.Module):
    def __init__(self, solver: Any, arguments: dict[str, Any], width: int = 32) -> None:
        super().__init__()
        self.layer, self.cell = nn.Linear(width, width), nn.GRUCell(width, width)
        self.solver, self.arguments = solver, arguments

    def slope(self, t: Tensor, h: Tensor) -> Tensor:
        return torch.tanh(self.layer(h))

    def forward(self, xs: Tensor, times: Tensor) -> Tensor:
        h = torch.zeros_like(xs[0])
        for i, x in enumerate(xs):
            h = self.cell(x, self.solver(self.slope, h, times[i : i + 2], **self.arguments)[-1])
        return h


def flow_calls(solver: str) -> dict[str, Call]:
    func, t = Flow(), torch.tensor([0.0, 4.0])
    start = torch.randn(64, 2), torch.zeros(64)

    def call(library: Any) -> Call:
        def solve() -> Tensor:
            z, change = getattr(library, solver)(func, start, t, **TOLERANCES)
            return z[-1].square().sum(1) + change[-1]

        return torch_call(solve, func)

    return {"fused": call(loopfuse), "torchdiffeq": call(torchdiffeq)}


def loop_calls(solver: str, is_compiled: bool, **arguments: Any) -> dict[str, Call]:
    xs, times = torch.randn(100, 16, 32), (0.05 + 0.3 * torch.rand(101)).cumsum(0)
    ours, theirs = (OdeRnn(getattr(lib, solver), arguments) for lib in (loopfuse, torchdiffeq))
    if solver == "odeint_adjoint":
        for model in (ours, theirs):
            model.arguments = arguments | {"adjoint_params": [*model.layer.parameters()]}
    ours = loopfuse.compile(ours) if is_compiled else ours
    return {
        "fused": torch_call(lambda: ours(xs, times), ours),
        "torchdiffeq": torch_call(lambda: theirs(xs, times), theirs),
    }


def run(options: Options) -> None:
    # An adaptive or adjoint solve is fused by itself, and the loop around it says so.
    warnings.filterwarnings("ignore", "(?s).*a loop of its own", loopfuse.FallbackWarning)
    table = Table("use".ljust(44), "fused ms", "over torchdiffeq", FLOOR)
    grid = {"method": "rk4", "options": {"step_size": 0.1}}
    rows = {
        "flow": (flow_calls("odeint"), 10),
        "flow, adjoint": (flow_calls("odeint_adjoint"), 10),
        "ODE-RNN, euler": (loop_calls("odeint", True, method="euler"), 1),
        "ODE-RNN, rk4 with step_size": (loop_calls("odeint", True, **grid), 1),
        "ODE-RNN, dopri5": (loop_calls("odeint", True, **TOLERANCES), 1),
        "ODE-RNN, euler, adjoint": (loop_calls("odeint_adjoint", True, method="euler"), 1),
        "ODE-RNN, euler, not compiled": (loop_calls("odeint", False, method="euler"), 1),
        "ODE-RNN, rk4 with step_size, not compiled": (loop_calls("odeint", False, **grid), 1),
    }
    for name, (calls, floor) in rows.items():
        times = race(calls, options.rounds)
        table.add(
            name,
            milliseconds(times["fused"]),
            speed_up(times, "torchdiffeq"),
            verdict(times, "torchdiffeq", floor),
        )
