"""Learns a Kalman filter's noise from tracks, and plots one estimate with its uncertainty.

Objects move in a plane, pushed at random, and a noisy sensor reads their positions. The filter
knows the laws of motion. It learns how hard the pushes are and how the sensor errs, by making the
readings as likely as it can, and never sees a true position.
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

import loopfuse

STEPS, TRACKS, INTERVAL = 120, 32, 0.1
TRUE_PUSH = torch.tensor([2.0, 0.7])
TRUE_SENSOR_ROOT = torch.tensor([[0.5, 0.0], [0.2, 0.3]])
# The state is the position, then the velocity.
MOTION = torch.eye(4) + torch.diag(torch.full((2,), INTERVAL), 2)
PUSH_EFFECT = torch.cat([INTERVAL**2 / 2 * torch.eye(2), INTERVAL * torch.eye(2)])
PLOT = Path(__file__).resolve().parents[1] / "build" / "kalman.png"


def simulate() -> tuple[Tensor, Tensor]:
    """The true positions and the readings, each (steps, tracks, 2)."""
    state, positions = torch.randn(TRACKS, 4), []
    for push in TRUE_PUSH * torch.randn(STEPS, TRACKS, 2):
        state = state @ MOTION.T + push @ PUSH_EFFECT.T
        positions.append(state[:, :2])
    truth = torch.stack(positions)
    return truth, truth + torch.randn_like(truth) @ TRUE_SENSOR_ROOT.T


class KalmanFilter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_push = nn.Parameter(torch.zeros(2))
        self.sensor_root = nn.Parameter(torch.eye(2))

    def sensor_noise(self) -> Tensor:
        return self.sensor_root.tril() @ self.sensor_root.tril().T

    def forward(self, readings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean log-likelihood of the readings; each estimated position, and its variance."""
        drift = PUSH_EFFECT @ torch.diag(self.log_push.exp() ** 2) @ PUSH_EFFECT.T
        noise = self.sensor_noise()
        mean = readings.new_zeros(readings.size(1), 4)
        covariance = torch.eye(4).expand(readings.size(1), 4, 4)
        scores, positions, variances = [], [], []
        for reading in readings:
            mean, covariance = mean @ MOTION.T, MOTION @ covariance @ MOTION.T + drift
            spread = covariance[:, :2, :2] + noise
            scores.append(MultivariateNormal(mean[:, :2], spread).log_prob(reading))
            gain = torch.linalg.solve(spread, covariance[:, :2]).mT
            mean = mean + (gain @ (reading - mean[:, :2])[..., None])[..., 0]
            covariance = covariance - gain @ spread @ gain.mT
            covariance = (covariance + covariance.mT) / 2
            positions.append(mean[:, :2])
            variances.append(covariance.diagonal(dim1=1, dim2=2)[:, :2])
        return torch.stack(scores).mean(), torch.stack(positions), torch.stack(variances)


def fit(model: nn.Module, readings: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(steps):
        optimizer.zero_grad()
        likelihood, _, _ = model(readings)
        (-likelihood).backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}: log-likelihood {likelihood.item():.3f} for each reading")


def plot(truth: Tensor, readings: Tensor, estimate: Tensor, deviation: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    times = INTERVAL * torch.arange(len(truth))
    for axis, axes in enumerate(figure.subplots(2, sharex=True)):
        middle, margin = estimate[:, axis], 2 * deviation[:, axis]
        axes.plot(times, readings[:, axis], ".", color="0.6", markersize=4, label="readings")
        axes.plot(times, truth[:, axis], color="black", linewidth=1, label="true position")
        axes.plot(times, middle, color="C0", label="estimate")
        band = "two standard deviations"
        axes.fill_between(times, middle - margin, middle + margin, alpha=0.25, label=band)
        axes.set_ylabel("xy"[axis])
    figure.axes[0].legend()
    figure.suptitle("A track that was kept out of training")
    figure.supxlabel("time")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--plot", type=Path, default=PLOT)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = loopfuse.compile(KalmanFilter(), strict=True)
    start = time.perf_counter()
    fit(model, simulate()[1], arguments.steps)
    print(f"Training took {time.perf_counter() - start:.1f} s, with compilation.")

    truth, readings = simulate()
    with torch.no_grad():
        _, estimate, variance = model(readings)
        print(f"Pushes: learnt {model.log_push.exp()}, true {TRUE_PUSH}")
        true_noise = TRUE_SENSOR_ROOT @ TRUE_SENSOR_ROOT.T
        print(f"Sensor: learnt {model.sensor_noise().flatten()}, true {true_noise.flatten()}")
    covered = ((estimate - truth).abs() < 2 * variance.sqrt()).float().mean()
    print(f"On new tracks, {covered:.1%} of the true positions are in the band (ideally 95.4%).")
    plot(truth[:, 0], readings[:, 0], estimate[:, 0], variance[:, 0].sqrt(), arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
