"""Training through odeint, beside torchdiffeq and diffrax"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor, nn

import loopfuse
from contestants import loss_weights
from options import Options
from table import ABSENT, Table, milliseconds, speed_up, verdict
from timing import Call, race

FLOORS = {"rk4": 15, "dopri5": 10}
TOLERANCES = {"rtol": 1e-5, "atol": 1e-7}  # float32 cannot reach the defaults
TIMES = 101


class RateNetwork(nn.Module):
    batch, width, duration = 16, 128, 10.0

    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.Linear(self.width, self.width)
        nn.init.normal_(self.recurrent.weight, std=1.2 / self.width**0.5)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.recurrent(torch.tanh(y)) - y

    @staticmethod
    def in_jax(tanh: Callable[[Any], Any], y: Any, weight: Any, bias: Any) -> Any:
        return tanh(y) @ weight.T + bias - y


class Perceptron(nn.Module):
    batch, width, duration = 20, 2, 10.0

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.layers(y)

    @staticmethod
    def in_jax(tanh: Callable[[Any], Any], y: Any, *parameters: Any) -> Any:
        first, first_bias, second, second_bias = parameters
        return tanh(y @ first.T + first_bias) @ second.T + second_bias


def torch_call(solve: Callable[[], Tensor], func: nn.Module) -> Call:
    def train() -> None:
        func.zero_grad()
        solution = solve()
        (solution * loss_weights(solution.shape)).sum().backward()

    return train


def diffrax_call(func: Any, y0: Tensor, t: Tensor, method: str, expected: Tensor) -> Call:
    """Raises unless diffrax finds the same solution."""
    import diffrax  # JAX takes a second to import
    import jax

    from jax_calls import to_jax

    class ThreeEighths(diffrax.AbstractERK):
        tableau = diffrax.ButcherTableau(
            a_lower=(np.array([1 / 3]), np.array([-1 / 3, 1]), np.array([1.0, -1, 1])),
            b_sol=np.array([1, 3, 3, 1]) / 8,
            b_error=np.zeros(4),
            c=np.array([1 / 3, 2 / 3, 1]),
        )
        interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: Any) -> int:
            return 4

    times, start, weights = to_jax(t), to_jax(y0), to_jax(loss_weights(expected.shape))
    is_fixed = method == "rk4"
    control = diffrax.StepTo(times) if is_fixed else diffrax.PIDController(**TOLERANCES)

    def loss(parameters: list[Any]) -> tuple[Any, Any]:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: func.in_jax(jax.numpy.tanh, y, *args)),
            ThreeEighths() if is_fixed else diffrax.Dopri5(),
            times[0],
            times[-1],
            None,
            start,
            parameters,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=control,
            # A checkpoint for every step spares it recomputing them.
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=len(t)),
            max_steps=len(t),
        )
        return (solution.ys * weights).sum(), solution.ys

    train = jax.jit(jax.grad(loss, has_aux=True))
    parameters = [to_jax(parameter) for parameter in func.parameters()]
    np.testing.assert_allclose(train(parameters)[1], expected, rtol=1e-2, atol=1e-2)
    return lambda: jax.block_until_ready(train(parameters))


def contestants(func: Any, method: str, options: Options) -> dict[str, Call]:
    y0, t = torch.randn(func.batch, func.width), torch.linspace(0, func.duration, TIMES)

    def fused() -> Tensor:
        return loopfuse.odeint(func, y0, t, method=method, options={"strict": True}, **TOLERANCES)

    def eager() -> Tensor:
        return torchdiffeq.odeint(func, y0, t, method=method, **TOLERANCES)

    expected = eager().detach()
    torch.testing.assert_close(fused(), expected, rtol=1e-2, atol=1e-2)
    calls = {"fused": torch_call(fused, func)}
    if "eager" in options.against:
        calls["torchdiffeq"] = torch_call(eager, func)
    if "jax" in options.against:
        calls["diffrax"] = diffrax_call(func, y0, t, method, expected)
    return calls


def run(options: Options) -> None:
    peers = ("torchdiffeq", "diffrax")
    table = Table(
        "model",
        "method",
        "fused ms",
        *(f"{peer} ms" for peer in peers),
        *(f"over {peer}" for peer in peers),
        "floor".ljust(23),
        "second floor".ljust(18),
    )
    for name, kind in {"rate network": RateNetwork, "2-50-2 MLP": Perceptron}.items():
        func = kind()
        for method, floor in FLOORS.items():
            times = race(contestants(func, method, options), options.rounds)
            table.add(
                name,
                method,
                *(milliseconds(times[c]) if c in times else ABSENT for c in ("fused", *peers)),
                *(speed_up(times, peer) for peer in peers),
                verdict(times, "torchdiffeq", floor),
                verdict(times, "diffrax", 1),
            )
