"""Fits a noisy Hodgkin-Huxley neuron to a voltage trace under a recorded current, and plots it.

The recording comes from a hidden neuron of the same form. A spike that comes a millisecond late
ruins a plain comparison of traces, so while fitting, the model's voltage is drawn towards the
recorded one. The noise is fitted to what then still differs. The plot shows the model running free.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import loopfuse

DURATION, STEP, SAMPLES = 120.0, 2**-6, 3841  # in ms
TRIALS = 8
PULL = 3.0  # towards the recording, per ms
REST = (-65.0, 0.05, 0.6, 0.32)  # the voltage in mV, then the gates m, h and n
NAMES = ("sodium, mS/cm²", "potassium, mS/cm²", "leak, mS/cm²", "noise, mV/√ms")
PLOT = Path(__file__).resolve().parents[1] / "build" / "noisy_neuron.png"


def ramp(x: Tensor) -> Tensor:
    """x / (1 - exp(-x)), which is 1 at zero."""
    x = torch.where(x.abs() < 1e-4, 1e-4, x)
    return x / -torch.expm1(-x)


class Neuron(nn.Module):
    noise_type, sde_type = "additive", "ito"

    def __init__(self, values: list[float], current: nn.Module) -> None:
        super().__init__()
        self.logs = nn.Parameter(torch.tensor(values).log())  # of what NAMES lists
        self.current = current
        self.guide: nn.Module | None = None

    def f(self, t: Tensor, state: Tensor) -> Tensor:
        v, m, h, n = state.unbind(1)
        sodium, potassium, leak, _ = self.logs.exp()
        ions = sodium * m**3 * h * (v - 50) + potassium * n**4 * (v + 77) + leak * (v + 54.4)
        dv = self.current(t) - ions
        if self.guide is not None:
            dv = dv + PULL * (self.guide(t) - v)
        dm = ramp((v + 40) / 10) * (1 - m) - 4 * torch.exp(-(v + 65) / 18) * m
        dh = 0.07 * torch.exp(-(v + 65) / 20) * (1 - h) - torch.sigmoid((v + 35) / 10) * h
        dn = 0.1 * ramp((v + 55) / 10) * (1 - n) - 0.125 * torch.exp(-(v + 65) / 80) * n
        return torch.stack([dv, dm, dh, dn], 1)

    def g(self, t: Tensor, state: Tensor) -> Tensor:
        on_voltage = torch.tensor([[1.0], [0.0], [0.0], [0.0]])
        return (self.logs[3].exp() * on_voltage).expand(len(state), 4, 1)

    def voltages(self, times: Tensor, trials: int) -> Tensor:
        start = torch.tensor(REST).expand(trials, 4)
        options = {"strict": True}
        return loopfuse.sdeint(self, start, times, method="euler", dt=STEP, options=options)[..., 0]


def fit(model: Neuron, times: Tensor, trace: Tensor, steps: int) -> None:
    model.guide = loopfuse.interpolate(times, trace)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        voltages = model.voltages(times, TRIALS)
        error = (voltages.mean(1) - trace).square().mean()
        # Between spikes, the trials should spread as widely as the recording strays from them.
        is_quiet = trace < -60
        strays = (voltages.mean(1) - trace).detach()[is_quiet].square().mean()
        spread = voltages.var(1)[is_quiet].mean()
        (error.log() + (spread / strays).log().square()).backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:4}: RMS error {math.sqrt(error.item()):.2f} mV")
    model.guide = None


def plot(times: Tensor, current: Tensor, traces: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    *panels, below = figure.subplots(3, sharex=True, height_ratios=(3, 3, 1))
    for axes, name in zip(panels, ("before fitting", "fitted"), strict=True):
        first, *_ = axes.plot(times, traces[name], color="C0", alpha=0.35, linewidth=1)
        first.set_label(f"{name}, {TRIALS} trials")
        axes.plot(times, traces["recorded"], color="black", linewidth=1, label="recorded")
        axes.set_ylabel("mV")
        axes.legend(loc="upper right")
    below.plot(times, current, color="0.4")
    below.set(xlabel="ms", ylabel="µA/cm²")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=PLOT)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    times, knots = torch.linspace(0, DURATION, SAMPLES), torch.linspace(0, DURATION, 41)
    current = loopfuse.interpolate(knots, 3 + 6 * torch.randn(len(knots)), kind="cubic")
    hidden, model = Neuron([120, 36, 0.3, 1.0], current), Neuron([60, 55, 0.6, 0.3], current)
    with torch.no_grad():
        traces = {"recorded": hidden.voltages(times, 1)[:, 0]}
        traces["before fitting"] = model.voltages(times, TRIALS)
    fit(model, times, traces["recorded"], arguments.steps)
    with torch.no_grad():
        traces["fitted"] = model.voltages(times, TRIALS)
        for name, found, true in zip(NAMES, model.logs.exp(), hidden.logs.exp(), strict=True):
            print(f"{name}: {found:.3g} (the hidden neuron has {true:.3g})")
    plot(times, current(times), traces, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
