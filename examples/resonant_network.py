"""Teaches a recurrent network of resonant neurons to answer two cues with opposite sweeps.

A cue is over in 4 ms and no delay may exceed 6 ms, so the neurons must pass most of each sweep on
among themselves. The weights and delays learn from the exact gradients of the spike times. Each
weight is complex: its angle is the point in the receiver's cycle towards which it pushes.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse import events

INPUTS, NEURONS, CUES, BATCH = 16, 24, 2, 16
CUE_LENGTH, JITTER, LONGEST_DELAY, T_END = 4.0, 0.1, 6.0, 50.0  # milliseconds
SAMPLE_AT = torch.linspace(2, T_END, 33)
SWEEP = SAMPLE_AT[4 : 4 + NEURONS]
TARGETS = torch.stack([SWEEP, SWEEP.flip(0)])  # when each neuron should fire, for each cue
FAR = 3.0  # a spike this many milliseconds from its target is better removed than moved
RINGING, RISING, RECOVERING = 0, 1, 2  # a neuron's phases
ONSET, PEAK, RECOVERED = 1.0, 2.0, 0.05  # the voltages that end them
PLOT = Path(__file__).resolve().parents[1] / "build" / "resonant_network.png"


class Resonator(events.Neuron):
    """A damped oscillator `z`, whose real part is the voltage, driven by a synaptic current `i`."""

    state = {"z": 0j, "i": 0j, "phase": RINGING}  # noqa: RUF012 (each neuron gets a copy)

    def __init__(self, periods: Tensor) -> None:
        super().__init__()
        self.pole = -0.2 + 2j * math.pi / periods

    def dynamics(self, x: Any) -> dict[str, Any]:
        spiking = torch.where(x.phase == RISING, 2.0, -x.z / 3)
        return {"z": torch.where(x.phase == RINGING, self.pole * x.z + x.i, spiking), "i": -x.i / 2}

    def threshold(self, x: Any) -> Tensor:
        return x.z.real - PEAK

    def reset(self, x: Any) -> dict[str, Any]:
        return {"phase": RECOVERING}

    def on_spike(self, x: Any, w: Tensor) -> dict[str, Any]:
        return {"i": x.i + w}

    def switches(self, x: Any) -> list[tuple[Tensor, dict[str, Any]]]:
        return [
            (torch.where(x.phase == RINGING, x.z.real - ONSET, -1), {"phase": RISING}),
            (torch.where(x.phase == RECOVERING, RECOVERED - x.z.real, -1), {"phase": RINGING}),
        ]


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cues = CUE_LENGTH * torch.rand(CUES, INPUTS)
        self.neuron = Resonator(periods=15 + 10 * torch.rand(NEURONS))
        self.weight = nn.Parameter(0.5 * torch.randn(INPUTS + NEURONS, NEURONS, dtype=torch.cfloat))
        self.delay = nn.Parameter(LONGEST_DELAY * torch.rand(INPUTS + NEURONS, NEURONS))

    def forward(self, labels: Tensor):  # noqa: ANN201 (the result's type has no public name)
        """Runs one trial for each label, on a freshly jittered cue."""
        times = (self.cues[labels] + JITTER * torch.randn(len(labels), INPUTS)).abs()
        # Each cue has half of the inputs to itself.
        times[torch.arange(INPUTS) % CUES != labels[:, None]] = math.inf
        inputs = times, torch.arange(INPUTS).expand_as(times)
        return events.simulate(
            self.neuron, inputs, self.weight, self.delay, T_END, sample_at=SAMPLE_AT
        )


def sweep_loss(run: Any, labels: Tensor) -> Tensor:
    """Spike times move spikes that are near their targets. Voltages add and remove the others."""
    first, targets = run.first_spikes(), TARGETS[labels]
    is_missing = first > targets + FAR
    timing = nn.functional.huber_loss(first.where(~is_missing, targets), targets)

    voltage = run.samples["z"].real
    lateness = SAMPLE_AT[:, None] - targets[:, None]  # of each sample, for each neuron
    should_fire = (lateness == 0) & is_missing[:, None]
    should_rest = (lateness.abs() > FAR) & (run.samples["phase"] == RINGING)
    too_low = (ONSET - voltage) * should_fire
    too_high = (voltage - ONSET / 2).relu() * should_rest
    return timing + (5 * too_low + 2 * too_high).sum(dim=1).mean()


def train(network: Network, steps: int) -> None:
    groups = [{"params": network.weight, "lr": 0.01}, {"params": network.delay, "lr": 0.05}]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    labels = torch.arange(BATCH) % CUES
    for step in range(steps):
        loss = sweep_loss(network(labels), labels)
        optimizer.zero_grad()
        loss.backward()
        # A neuron that barely reaches its onset has a huge gradient.
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            network.delay.clamp_(0, LONGEST_DELAY)
        if step % 100 == 0:
            print(f"step {step:4}: loss {loss.item():.3f}")


@torch.no_grad()
def score(network: Network) -> tuple[float, float]:
    """On new trials, the share of targets hit within 1 ms, and the other spikes per trial."""
    labels = torch.arange(100) % CUES
    run = network(labels)
    hits = (run.first_spikes() - TARGETS[labels]).abs() < 1
    strays = (run.neurons >= 0).sum() - hits.sum()
    return hits.float().mean().item(), strays.item() / len(labels)


def plot(runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(CUES, len(runs), sharex=True, sharey=True)
    for column, (title, run) in enumerate(runs.items()):
        for cue, axes in enumerate(grid[:, column]):
            fired = run.neurons[cue] >= 0
            axes.axvspan(0, CUE_LENGTH, color="0.92", label="cue")
            axes.scatter(TARGETS[cue], range(NEURONS), s=50, color="C1", alpha=0.4, label="target")
            spikes = run.times[cue, fired], run.neurons[cue, fired]
            axes.scatter(*spikes, marker="|", color="black", label="spike")
            axes.set(title=f"Cue {cue}, {title}", xlim=(0, T_END))
    grid[0, -1].legend(loc="lower right")
    figure.supxlabel("time, ms")
    figure.supylabel("neuron")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=PLOT)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    network, runs = Network(), {}

    def report(title: str) -> None:
        hits, strays = score(network)
        print(f"{title}: {hits:.1%} of targets hit within 1 ms, {strays:.1f} other spikes a trial")
        with torch.no_grad():
            runs[title] = network(torch.arange(CUES))

    report("before training")
    train(network, arguments.steps)
    report("after training")
    plot(runs, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
