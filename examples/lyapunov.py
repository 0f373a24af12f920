"""Plots the Lyapunov spectrum of a random rate network as its gain crosses into chaos.

A basis of small perturbations moves along with the state, by `jvp` of one step. QR keeps it
orthonormal, and the logarithms of R's diagonal add up to the exponents. The method is first checked
on the Lorenz system, whose exponents are about 0.906, 0 and -14.57.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.func import jvp, vmap

import loopfuse

GAINS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0)
PLOT = Path(__file__).resolve().parents[1] / "build" / "lyapunov.png"

Slope = Callable[[Tensor], Tensor]


def lorenz(state: Tensor) -> Tensor:
    x, y, z = state
    return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def rate_network(weight: Tensor) -> Slope:
    return lambda v: torch.tanh(v) @ weight.T - v


def runge_kutta(slope: Slope, state: Tensor, dt: float) -> Tensor:
    k1 = slope(state)
    k2 = slope(state + dt / 2 * k1)
    k3 = slope(state + dt / 2 * k2)
    k4 = slope(state + dt * k3)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


@loopfuse.compile(strict=True)
def spectrum(slope: Slope, state: Tensor, dt: float, steps: int) -> Tensor:
    """The exponents, largest first. The first tenth of the run, before it settles, is left out."""

    def push(point: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        return jvp(lambda y: runge_kutta(slope, y, dt), (point,), (direction,))

    basis, stretches = torch.eye(len(state), dtype=state.dtype), []
    for _ in range(steps):
        state, moved = vmap(push, (None, 1), (None, 1))(state, basis)
        basis, triangle = torch.linalg.qr(moved)
        stretches.append(triangle.diagonal().abs().log())
    rates = torch.stack(stretches)[steps // 10 :].mean(0) / dt
    return rates.sort(descending=True).values


def plot(spectra: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, largest = figure.subplots(1, 2)
    for gain, exponents in zip(GAINS, spectra, strict=True):
        whole.plot(range(1, len(exponents) + 1), exponents, label=f"{gain:g}")
    whole.set(xlabel="rank", ylabel="Lyapunov exponent")
    whole.legend(title="gain", ncols=2)
    largest.plot(GAINS, spectra[:, 0], "o-", color="black")
    largest.set(xlabel="gain", ylabel="largest exponent; above zero is chaos")
    for axes in (whole, largest):
        axes.axhline(0, color="0.6", linewidth=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=100)
    parser.add_argument("--steps", type=int, default=3000, help="for each gain")
    parser.add_argument("--plot", type=Path, default=PLOT)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    start = time.perf_counter()
    exponents = spectrum(lorenz, torch.ones(3, dtype=torch.float64), 0.01, 40 * arguments.steps)
    print("Lorenz system:", ", ".join(f"{each:.3f}" for each in exponents))

    neurons, spectra = arguments.neurons, []
    coupling, state = torch.randn(neurons, neurons) / neurons**0.5, torch.randn(neurons)
    for gain in GAINS:
        spectra.append(spectrum(rate_network(gain * coupling), state, 0.1, arguments.steps))
        print(f"gain {gain:4}: largest exponent {spectra[-1][0]:6.3f}")
    print(f"That took {time.perf_counter() - start:.1f} s, with compilation.")
    plot(torch.stack(spectra), arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
