"""Training through sdeint, beside torchsde and diffrax"""

from typing import Any

import torch
import torchsde
from torch import Tensor, nn

import loopfuse
from contestants import loss_weights
from options import Options
from sections.ode import torch_call
from table import ABSENT, Table, milliseconds, speed_up, verdict
from timing import Call, race

FLOOR = 15
STEPS, OUTPUTS, DURATION = 512, 17, 2.0  # so that every step is exact in float32
STRICT = {"strict": True}


class NoisyRates(nn.Module):
    batch, width, noise_type, sde_type = 16, 128, "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.Linear(self.width, self.width)
        self.spread = nn.Parameter(torch.full((self.width,), 0.3))

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.recurrent(torch.tanh(y)) - y

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.spread * torch.tanh(y + 1)

    @staticmethod
    def in_jax(tanh: Any, y: Any, spread: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
        return tanh(y) @ weight.T + bias - y, spread * tanh(y + 1)


class LatentNetwork(nn.Module):
    batch, width, noise_type, sde_type = 64, 4, "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))
        self.spread = nn.Parameter(torch.full((4,), 0.3))

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.layers(y)

    g = NoisyRates.g

    @staticmethod
    def in_jax(tanh: Any, y: Any, spread: Any, *layers: Any) -> tuple[Any, Any]:
        first, first_bias, second, second_bias = layers
        return tanh(y @ first.T + first_bias) @ second.T + second_bias, spread * tanh(y + 1)


def diffrax_call(sde: Any, y0: Tensor, ts: Tensor, method: str) -> Call:
    """At its quickest: with noise that is drawn at once, and no recomputation."""
    import diffrax  # JAX takes a second to import
    import jax
    import lineax

    from jax_calls import to_jax

    def drift(t: Any, y: Any, parameters: Any) -> Any:
        return sde.in_jax(jax.numpy.tanh, y.reshape(y0.shape), *parameters)[0].ravel()

    def diffusion(t: Any, y: Any, parameters: Any) -> Any:
        entries = sde.in_jax(jax.numpy.tanh, y.reshape(y0.shape), *parameters)[1]
        return lineax.DiagonalLinearOperator(entries.ravel())

    start, weights = to_jax(y0).ravel(), to_jax(loss_weights(torch.Size([len(ts), y0.numel()])))
    solver = diffrax.Euler() if method == "euler" else diffrax.Midpoint()

    def loss(parameters: list[Any], key: Any) -> Any:
        increments = jax.random.normal(key, (STEPS, len(start))) * (DURATION / STEPS) ** 0.5

        def noise(t0: Any, t1: Any) -> Any:
            return increments[(t0 * (STEPS / DURATION)).round().astype(int)]

        terms = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(diffusion, noise))
        solution = diffrax.diffeqsolve(
            terms,
            solver,
            0.0,
            DURATION,
            DURATION / STEPS,
            start,
            parameters,
            saveat=diffrax.SaveAt(ts=to_jax(ts)),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=STEPS),
            max_steps=STEPS,
        )
        return (solution.ys * weights).sum()

    train, key = jax.jit(jax.grad(loss)), jax.random.key(0)
    parameters = [to_jax(parameter) for parameter in sde.parameters()]
    return lambda: jax.block_until_ready(train(parameters, key))


def contestants(sde: Any, solver: str, method: str, has_bm: bool, options: Options) -> Any:
    y0, ts = torch.randn(sde.batch, sde.width), torch.linspace(0, DURATION, OUTPUTS)
    sde.sde_type = "stratonovich" if method == "midpoint" else "ito"

    def call(library: Any, settings: Any) -> Call:
        def solve() -> Any:
            bm = torchsde.BrownianInterval(0.0, DURATION, y0.shape) if has_bm else None
            run = getattr(library, solver)
            return run(sde, y0, ts, bm, method, dt=DURATION / STEPS, options=settings)

        return torch_call(solve, sde)

    calls = {"fused": call(loopfuse, STRICT)}
    if "eager" in options.against:
        calls["torchsde"] = call(torchsde, None)
    if "jax" in options.against and solver == "sdeint" and method != "srk" and not has_bm:
        calls["diffrax"] = diffrax_call(sde, y0, ts, method)
    return calls


CASES = [
    ("sdeint", "euler", False),
    ("sdeint", "midpoint", False),
    ("sdeint", "srk", False),
    ("sdeint_adjoint", "euler", False),
    ("sdeint", "euler", True),
    ("sdeint_adjoint", "euler", True),
]


def run(options: Options) -> None:
    peers = ("torchsde", "diffrax")
    table = Table(
        "model",
        "solver".ljust(30),
        "fused ms",
        *(f"over {peer}" for peer in peers),
        "floor".ljust(23),
        "second floor".ljust(18),
    )
    for name, kind in {"rate network": NoisyRates, "4-32-4 MLP": LatentNetwork}.items():
        for solver, method, has_bm in CASES:
            times = race(contestants(kind(), solver, method, has_bm, options), options.rounds)
            table.add(
                name,
                f"{solver}, {method}{', with bm' if has_bm else ''}",
                milliseconds(times["fused"]),
                *(speed_up(times, peer) for peer in peers),
                verdict(times, "torchsde", 1 if has_bm else FLOOR),
                verdict(times, "diffrax", 1) if "diffrax" in times else ABSENT,
            )
