"""Trains a subLSTM character model on Python's own documentation, eager beside fused.

PyTorch has no built-in layer for this cell (Costa et al., 2017), so it is written as a plain loop.
Both runs start from the same weights and see the same batches.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import loopfuse

LENGTH, BATCH, WIDTH = 128, 16, 128
PLOT = Path(__file__).resolve().parents[1] / "build" / "char_demo.png"


class CharSubLSTM(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.ih = nn.Linear(width, 4 * width)
        self.hh = nn.Linear(width, 4 * width, bias=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(
        self, tokens: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        xs = self.embedding(tokens)
        h, c = state or (torch.zeros_like(xs[0]), torch.zeros_like(xs[0]))
        outputs = []
        for x in xs:
            i, f, z, o = torch.sigmoid(self.ih(x) + self.hh(h)).chunk(4, dim=1)
            c = f * c + z - i
            h = torch.sigmoid(c) - o
            outputs.append(h)
        return self.head(torch.stack(outputs)), (h, c)


@dataclass
class History:
    """The wall time and the loss after each update."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def seconds_per_update(self) -> float:
        return statistics.median(b - a for a, b in pairwise([0.0, *self.seconds]))


def updates(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Iterator[float]:
    """Trains for as long as it is iterated, and yields each loss."""
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(tokens) - LENGTH, (BATCH,), generator=generator)
        batch = tokens[torch.arange(LENGTH + 1)[:, None] + starts]
        logits, _ = model(batch[:-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def train(name: str, model: nn.Module, tokens: Tensor, seconds: float) -> History:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    history = History()
    layout = "{desc} {percentage:3.0f}%|{bar:30}|{postfix}"
    with tqdm(desc=name, total=seconds, bar_format=layout) as bar:
        start = time.perf_counter()
        for loss in updates(model, optimizer, tokens):
            elapsed = time.perf_counter() - start
            history.seconds.append(elapsed)
            history.losses.append(loss)
            bar.set_postfix_str(f"{len(history.losses)} updates, loss {loss:.2f}", refresh=False)
            bar.update(min(elapsed, seconds) - bar.n)
            if elapsed >= seconds:
                break
    return history


def running_mean(values: list[float], window: int = 25) -> list[float]:
    return [statistics.fmean(values[max(0, i - window) : i + 1]) for i in range(len(values))]


def plot(histories: dict[str, History], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, history in histories.items():
        label = f"{name}: {len(history.losses)} updates"
        axes.plot(history.seconds, running_mean(history.losses), label=label)
    axes.set_title("A subLSTM character model")
    axes.set_xlabel("wall time in seconds, compilation included")
    axes.set_ylabel("training loss in nats per character")
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


@torch.no_grad()
def sample(model: nn.Module, alphabet: list[str], prompt: str, length: int = 400) -> str:
    temperature = 0.6
    tokens = torch.tensor([[alphabet.index(character)] for character in prompt])
    state = None
    text = prompt
    for _ in range(length):
        logits, state = model(tokens, state)
        tokens = torch.multinomial(torch.softmax(logits[-1] / temperature, dim=-1), 1)
        text += alphabet[int(tokens)]
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=50, help="training time for each run")
    parser.add_argument("--plot", type=Path, default=PLOT, help="where to save the plot")
    arguments = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    tokens = torch.tensor([codes[character] for character in text])
    print(f"Training on {len(text):,} characters, {arguments.seconds:g} seconds for each run")

    torch.manual_seed(0)
    model = CharSubLSTM(len(alphabet), WIDTH)
    eager = train("eager", copy.deepcopy(model), tokens, arguments.seconds)
    fused = train("fused", loopfuse.compile(model), tokens, arguments.seconds)

    plot({"eager": eager, "fused": fused}, arguments.plot)
    slow, fast = eager.seconds_per_update(), fused.seconds_per_update()
    print(f"\nOne update takes {slow * 1e3:.1f} ms eager and {fast * 1e3:.1f} ms fused.")
    print(f"Speed-up: {slow / fast:.1f}x")
    print(f"Plot: {arguments.plot}")
    # The compiled model shares its parameters with the original, which is now trained too.
    print(f"\nThe model writes:\n{sample(model, alphabet, 'The ')}")


if __name__ == "__main__":
    main()
