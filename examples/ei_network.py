"""Fits an excitatory-inhibitory rate network to noisy traces, and plots the fit.

The traces come from a hidden network of the same form. Each trial drives the units with a
different pulse; one trial is kept out of training, and that is the one plotted.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from loopfuse import odeint

EXCITATORY, INHIBITORY = 6, 2
UNITS = EXCITATORY + INHIBITORY
TRIALS, DURATION, SAMPLES, NOISE = 24, 12.0, 61, 0.02
PLOT = Path(__file__).resolve().parents[1] / "build" / "ei_network.png"


class RateNetwork(nn.Module):
    """Wilson-Cowan units that obey Dale's law: all synapses of a unit have the same sign."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.signs = torch.tensor([1.0] * EXCITATORY + [-EXCITATORY / INHIBITORY] * INHIBITORY)
        self.log_weights = nn.Parameter(math.log(strength) + 0.5 * torch.randn(UNITS, UNITS))
        self.log_tau = nn.Parameter(0.3 * torch.randn(UNITS))
        self.bias = nn.Parameter(torch.randn(UNITS) * 0.5 - 1)

    def forward(self, drive: Tensor, times: Tensor) -> Tensor:
        def slope(t: Tensor, rates: Tensor) -> Tensor:
            weights = self.log_weights.exp() * self.signs
            pulse = drive * torch.exp(-((t - 3) ** 2) / 2)
            current = rates @ weights.T + self.bias + pulse
            return (torch.sigmoid(current) - rates) / self.log_tau.exp()

        rest = torch.zeros_like(drive)
        return odeint(slope, rest, times, rtol=1e-4, atol=1e-6, options={"strict": True})


def fit(model: RateNetwork, drive: Tensor, times: Tensor, traces: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(drive, times), traces)
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:4}: RMS error {loss.item() ** 0.5:.4f}")


def plot(times: Tensor, traces: Tensor, before: Tensor, after: Tensor, path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for unit, axes in enumerate(figure.subplots(2, UNITS // 2, sharex=True, sharey=True).flat):
        kind, colour = ("excitatory", "C3") if unit < EXCITATORY else ("inhibitory", "C0")
        axes.plot(times, traces[:, unit], ".", color="0.4", markersize=4, label="recorded")
        axes.plot(times, before[:, unit], "--", color="0.7", label="before fitting")
        axes.plot(times, after[:, unit], color=colour, label="fitted")
        axes.set_title(f"unit {unit}, {kind}")
    figure.axes[0].legend()
    figure.suptitle("A trial that was kept out of training")
    figure.supxlabel("time")
    figure.supylabel("rate")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plot", type=Path, default=PLOT)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    hidden, model = RateNetwork(strength=1.0), RateNetwork(strength=0.3)
    times, drive = torch.linspace(0, DURATION, SAMPLES), 3 * torch.randn(TRIALS, UNITS)
    with torch.no_grad():
        traces = hidden(drive, times) + NOISE * torch.randn(SAMPLES, TRIALS, UNITS)
        before = model(drive, times)[:, 0]
    fit(model, drive[1:], times, traces[:, 1:], arguments.steps)
    with torch.no_grad():
        after = model(drive, times)[:, 0]
    error = nn.functional.mse_loss(after, traces[:, 0]) ** 0.5
    print(f"RMS error on the held-out trial: {error:.4f} (the noise is {NOISE})")
    plot(times, traces[:, 0], before, after, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
