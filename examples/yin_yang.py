"""Trains a 5-200-3 network of LIF neurons on the Yin-Yang data, with exact spike-time gradients.

The class is that of the output neuron that fires first. The set-up follows EventProp (Wunderlich
and Pehle, 2021), with a sharper loss and a shorter schedule. The data is from Kriener et al.

    python examples/yin_yang.py --seeds 0 1 2 [--learn-delays]
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from loopfuse import events

INPUTS, HIDDEN, CLASSES = 5, 200, 3
LAST_INPUT, T_END = 30.0, 50.0  # milliseconds
BATCH = 32


def yin_yang(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Points in a disc, and their labels in equal numbers: yin, yang or dot."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randperm(count, generator=generator) % CLASSES
    points = torch.zeros(count, 2, dtype=torch.float64)
    pending = torch.arange(count)
    while len(pending):
        points[pending] = torch.rand(len(pending), 2, dtype=torch.float64, generator=generator)
        x, y = points[pending].T
        left, centre, right = (torch.hypot(x - c, y - 0.5) for c in (0.25, 0.5, 0.75))
        side = (left <= 0.25) | ((y > 0.5) & (right > 0.25))
        drawn = torch.where((left < 0.1) | (right < 0.1), 2, side.long())
        pending = pending[(centre > 0.5) | (drawn != labels[pending])]
    return points, labels


def encode(points: Tensor) -> tuple[Tensor, Tensor]:
    """Five spikes per point: at x, y, 1 - x and 1 - y, and a bias spike at zero."""
    times = LAST_INPUT * torch.cat([points, 1 - points, torch.zeros_like(points[:, :1])], dim=1)
    return times, torch.arange(INPUTS).expand_as(times)


class Network(nn.Module):
    def __init__(self, learn_delays: bool) -> None:
        super().__init__()
        self.neuron = events.LIF(tau_m=20.0, tau_s=5.0)
        self.hidden = nn.Parameter(torch.normal(1.5, 0.78, (INPUTS, HIDDEN)))
        self.output = nn.Parameter(torch.normal(0.93, 0.1, (HIDDEN, CLASSES)))
        self.mask = self.connect(torch.ones_like(self.hidden), torch.ones_like(self.output)).bool()
        self.delays = nn.ParameterList(
            [torch.rand_like(self.hidden), torch.rand_like(self.output)] if learn_delays else []
        )

    @staticmethod
    def connect(hidden: Tensor, output: Tensor) -> Tensor:
        """The two layers in one matrix. Output neurons send nothing."""
        return nn.functional.pad(torch.block_diag(hidden, output), (0, 0, 0, CLASSES))

    def simulate(self, points: Tensor):  # noqa: ANN201 (the result's type has no public name)
        weight = self.connect(self.hidden, self.output)
        delay = self.connect(*self.delays) if self.delays else None
        return events.simulate(self.neuron, encode(points), weight, delay, T_END, mask=self.mask)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """When each hidden neuron first fires, and each output neuron."""
        return self.simulate(points).first_spikes().split([HIDDEN, CLASSES], dim=1)

    @torch.no_grad()
    def repair(self, hidden: Tensor, output: Tensor, labels: Tensor, step: float) -> None:
        """Keeps delays legal, and excites neurons that have gone silent: they get no gradient."""
        for delay in self.delays:
            delay.clamp_(min=0)
        self.hidden += step * hidden.isinf().all(dim=0)
        missing = output.isinf() & nn.functional.one_hot(labels, CLASSES).bool()
        self.output += 4 * step * hidden.isfinite().float().T @ missing.float()

    @torch.no_grad()
    def classify(self, points: Tensor) -> Tensor:
        """The class of each point, or -1 if no output neuron fires."""
        first, winner = torch.cat([self(part)[1] for part in points.split(1000)]).min(dim=1)
        return winner.where(first.isfinite(), -1)


def first_spike_loss(times: Tensor, labels: Tensor) -> Tensor:
    """A cross-entropy on the times, and a small cost for answering late."""
    times = times.clamp(max=T_END)
    lateness = torch.expm1(times.gather(1, labels[:, None]) / 6.4).mean()
    return nn.functional.cross_entropy(-times / 0.3, labels) + 6e-3 * lateness


def train(seed: int, epochs: int, learn_delays: bool) -> Network:
    torch.manual_seed(seed)
    points, labels = yin_yang(5000, seed=42)
    network = Network(learn_delays)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    progress = tqdm(range(epochs), desc=f"seed {seed}", unit="epoch")
    for _ in progress:
        losses, correct = [], 0
        for batch in torch.randperm(len(points)).split(BATCH):
            hidden, times = network(points[batch])
            loss = first_spike_loss(times, labels[batch])
            optimizer.zero_grad()
            loss.backward()
            # A neuron that barely reaches its threshold has a huge gradient.
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            network.repair(hidden, times, labels[batch], step=schedule.get_last_lr()[0])
            losses.append(loss.item())
            correct += int((times.argmin(dim=1) == labels[batch]).sum())
        schedule.step()
        progress.set_postfix(loss=statistics.mean(losses), accuracy=f"{correct / len(points):.1%}")
    return network


def save_figures(network: Network, points: Tensor, labels: Tensor, folder: Path) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    colours = ["tab:blue", "tab:orange", "tab:green"]
    folder.mkdir(parents=True, exist_ok=True)

    with torch.no_grad():
        run = network.simulate(points[:1])
    times, neurons = run.times[0], run.neurons[0]
    figure = Figure(figsize=(7, 5), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=[1, 5, 1])
    for label, colour in enumerate(colours):
        top.eventplot(times[neurons == HIDDEN + label].tolist(), lineoffsets=label, colors=colour)
    middle.scatter(times[neurons < HIDDEN], neurons[neurons < HIDDEN], s=6, c="black")
    bottom.scatter(*encode(points[:1]), marker="|", c="black")
    top.set(
        ylabel="output",
        ylim=(-0.6, 2.6),
        yticks=range(CLASSES),
        title=f"Spikes for a point of class {int(labels[0])}",
    )
    middle.set(ylabel="hidden neuron")
    bottom.set(ylabel="input", ylim=(-1, INPUTS), yticks=range(0, INPUTS, 2), xlabel="time, ms")
    figure.savefig(folder / "yin_yang_raster.png", dpi=120)

    axis = torch.linspace(0, 1, 150, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    inside = (grid - 0.5).norm(dim=1) <= 0.5
    classes = torch.full((len(grid),), -1).masked_scatter(inside, network.classify(grid[inside]))
    style = {"cmap": ListedColormap(["white", *colours]), "vmin": -1.5, "vmax": 2.5}
    figure = Figure(figsize=(5, 5), layout="constrained")
    plot = figure.subplots()
    plot.pcolormesh(axis, axis, classes.reshape(len(axis), -1).T, alpha=0.35, **style)
    plot.scatter(*points.T, c=labels, s=8, **style)
    plot.set(aspect="equal", title="Decisions, and the test points")
    figure.savefig(folder / "yin_yang_decisions.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--learn-delays", action="store_true")
    parser.add_argument("--figures", type=Path, default=Path("build"), help="where to save them")
    arguments = parser.parse_args()

    points, labels = yin_yang(1000, seed=40)
    accuracies = []
    for seed in arguments.seeds:
        start = time.perf_counter()
        network = train(seed, arguments.epochs, arguments.learn_delays)
        accuracies.append((network.classify(points) == labels).double().mean().item())
        seconds = time.perf_counter() - start
        print(f"seed {seed}: test accuracy {accuracies[-1]:.1%} in {seconds:.0f} s")
    print(f"mean test accuracy: {statistics.mean(accuracies):.2%}")
    save_figures(network, points, labels, arguments.figures)
    print(f"saved a spike raster and the decision map in {arguments.figures}")


if __name__ == "__main__":
    main()
