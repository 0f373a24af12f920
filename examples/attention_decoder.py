"""Trains an attention decoder to reverse strings of digits, then decodes until the end token.

Each batch has sources of another length. The decoder is told the right previous token less and less
often, and the attention grows sharper. None of this needs a new kernel after the first batches.
"""

import argparse
import random
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import loopfuse

START, END, TOKENS = 10, 11, 12  # after the ten digits
SHORTEST, LONGEST = 6, 20
BATCH, WIDTH = 32, 64


def make_batch(length: int) -> tuple[Tensor, Tensor]:
    """Sources as (batch, length), and their targets as (length + 1, batch)."""
    sources = torch.randint(10, (BATCH, length))
    return sources, F.pad(sources.flip(1), (0, 1), value=END).T


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.cell = nn.GRUCell(2 * WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(2 * WIDTH, TOKENS)
        self.temperature = 1.0

    def start(self, sources: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        memory, _ = self.encoder(self.embed(F.pad(sources, (1, 0), value=START)))
        token = sources.new_full([len(sources)], START)
        return memory, token, memory[:, -1], torch.zeros_like(memory[:, -1])

    def step(
        self, memory: Tensor, token: Tensor, state: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        state = self.cell(torch.cat([self.embed(token), context], 1), state)
        scores = memory @ self.query(state)[..., None]
        context = (F.softmax(scores / self.temperature, 1) * memory).sum(1)
        return self.head(torch.cat([state, context], 1)), state, context

    def forward(self, sources: Tensor, targets: Tensor, forcing: float) -> Tensor:
        memory, token, state, context = self.start(sources)
        outputs = []
        for target in targets:
            logits, state, context = self.step(memory, token, state, context)
            outputs.append(logits)
            token = target if random.random() < forcing else logits.argmax(1)
        return F.cross_entropy(torch.cat(outputs), targets.flatten())

    @torch.no_grad()
    def decode(self, sources: Tensor) -> Tensor:
        memory, token, state, context = self.start(sources)
        tokens, has_ended = [], torch.zeros(len(sources), dtype=torch.bool)
        for _ in range(4 * LONGEST):
            logits, state, context = self.step(memory, token, state, context)
            token = logits.argmax(1).masked_fill(has_ended, END)
            tokens.append(token)
            has_ended = has_ended | (token == END)
            if has_ended.all():
                break
        return torch.stack(tokens)


def train(model: Reverser, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        model.temperature = 2 - step / steps
        sources, targets = make_batch(random.randint(SHORTEST, LONGEST))
        loss = model(sources, targets, forcing=0.9 - 0.4 * step / steps)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:4}: loss {loss.item():.3f}, {loopfuse.stats().compiles} builds")


def as_text(tokens: Tensor) -> str:
    return "".join(str(token) for token in tokens.tolist() if token < START)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    arguments = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    model = loopfuse.compile(Reverser(), strict=True)
    start = time.perf_counter()
    train(model, arguments.steps)
    print(f"Training took {time.perf_counter() - start:.1f} s, with compilation.")

    for length in (SHORTEST, 13, LONGEST):
        sources, targets = make_batch(length)
        decoded = [as_text(tokens) for tokens in model.decode(sources).T]
        right = sum(
            text == as_text(target) for text, target in zip(decoded, targets.T, strict=True)
        )
        print(f"{as_text(sources[0])} -> {decoded[0]}; {right} of {BATCH} such strings are right")
    print(loopfuse.stats())


if __name__ == "__main__":
    main()
