"""Trains a small recurrent model of a distortion pedal, exports it, and streams audio through it.

The pedal is a diode clipper: a low-pass filter whose capacitor two diodes discharge. The exported
model has a free length and takes its state as an input. `run_exported.py` runs it block by block,
in a process that imports neither PyTorch nor loopfuse.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.export import Dim

import loopfuse

WIDTH = 16
FOLDER = Path(__file__).resolve().parents[1] / "build" / "export_audio"


def tones(samples: int, clips: int) -> Tensor:
    """Three random partials that swell and fade, as (samples, clips, 1)."""
    time = torch.arange(samples).view(-1, 1, 1)
    partials = torch.sin(time * 0.2 * torch.rand(clips, 3) + 7 * torch.rand(clips, 3))
    swell = torch.sin(time * 0.005 + 7 * torch.rand(clips, 1)).abs()
    return swell * (partials * torch.rand(clips, 3)).sum(2, keepdim=True)


@loopfuse.compile
def pedal(audio: Tensor) -> Tensor:
    voltage, voltages = torch.zeros_like(audio[0]), []
    for sample in audio:
        voltage = voltage + 0.2 * (sample - voltage) - 0.002 * torch.sinh(8 * voltage)
        voltages.append(voltage)
    return torch.stack(voltages)


class MinimalGatedUnit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.candidate = nn.Linear(WIDTH + 1, WIDTH), nn.Linear(WIDTH + 1, WIDTH)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, audio: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for sample in audio:
            gate = torch.sigmoid(self.gate(torch.cat([sample, state], 1)))
            candidate = torch.tanh(self.candidate(torch.cat([sample, gate * state], 1)))
            state = torch.lerp(state, candidate, gate)
            outputs.append(self.head(state))
        return torch.stack(outputs), state


def train(model: nn.Module, iterations: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in range(iterations):
        audio = tones(256, 32)
        loss = nn.functional.mse_loss(model(audio, torch.zeros(32, WIDTH))[0], pedal(audio))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def export(model: nn.Module, path: Path) -> None:
    clips = Dim("clips")
    torch.onnx.export(
        model.eval(),
        (tones(8, 2), torch.zeros(2, WIDTH)),
        path,
        dynamic_shapes=({0: Dim("samples"), 1: clips}, {0: clips}),
        input_names=["audio", "state"],
        external_data=False,
        verbose=False,
    )


def plot(audio: Tensor, target: Tensor, streamed: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    axes, shown = figure.subplots(), slice(-600, None)
    axes.plot(audio[shown].flatten(), color="0.8", label="input")
    axes.plot(target[shown].flatten(), color="black", label="pedal")
    axes.plot(streamed[shown].flatten(), "--", color="tab:orange", label="ONNX Runtime")
    axes.set(xlabel="sample", ylabel="voltage")
    axes.legend(ncols=3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = loopfuse.compile(MinimalGatedUnit())
    train(model, arguments.iterations)
    export(model, folder / "pedal.onnx")

    audio = tones(48_000, 1)
    np.save(folder / "input.npy", audio.numpy())
    files = [folder / name for name in ("pedal.onnx", "input.npy", "output.npy")]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("run_exported.py"), *files], check=True
    )
    streamed, target = torch.from_numpy(np.load(files[-1])), pedal(audio)
    with torch.no_grad():
        difference = (streamed - model(audio, torch.zeros(1, WIDTH))[0]).abs().max()
    print(f"Largest difference from PyTorch: {difference:.1e}")
    print(f"Error to signal: {(streamed - target).square().sum() / target.square().sum():.2%}")
    plot(audio, target, streamed, folder / "plot.png")
    print(f"Wrote {folder / 'plot.png'}")


if __name__ == "__main__":
    main()
