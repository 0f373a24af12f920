"""Runs public recurrent models unchanged under `compile`, and prints what became of each."""

import argparse
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import loopfuse
import machine
from public_models import BATCH, STEPS, WIDTH, Model, models
from table import ABSENT, Table, ratio
from timing import race

CHECKED_STEPS = 20  # several of the models are chaotic, and amplify rounding over more


def train(model: nn.Module, xs: Tensor) -> list[Tensor]:
    torch.manual_seed(0)
    output = pytree.tree_leaves(model(xs))[0]
    leaves = [xs, *(p for p in model.parameters() if p.requires_grad)]
    loss = (output * torch.linspace(-1, 1, output.size(-1))).sum()
    return [output, *torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)]


def make(entry: Model, dtype: torch.dtype, steps: int = STEPS) -> tuple[nn.Module, Tensor]:
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    shape = (BATCH, steps, WIDTH) if entry.batch_first else (steps, BATCH, WIDTH)
    return entry.build().to(dtype), (2 * torch.randn(shape)).requires_grad_()


def worst_error(entry: Model) -> str:
    """Over the output and every gradient, relative to each one's largest element."""
    for dtype, note in ((torch.float64, ""), (torch.float32, " (float32)")):
        model, xs = make(entry, dtype, CHECKED_STEPS)
        try:
            expected = train(model, xs)
        except RuntimeError:
            continue  # the package does not run in float64
        actual = train(loopfuse.compile(make(entry, dtype)[0]), xs)
        errors = [
            (a - b).abs().max() / b.abs().max().clamp(min=1)
            for a, b in zip(actual, expected, strict=True)
        ]
        return f"{torch.stack(errors).max():.0e}{note}"
    return "fails in eager"


def outcome(loops: list[Any]) -> str:
    if not loops:
        return "no time loop ran"
    reasons = [loop.reason for loop in loops if not loop.fused]
    return (
        "fell back: " + reasons[0].partition("Cause: ")[2].splitlines()[0] if reasons else "fused"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="only models whose package or name has one of these"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns of timing; 0 for none")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    print(machine.describe(2))
    table, outcomes = Table("package", "model", "error", "training", "outcome"), []
    for entry in models():
        if arguments.words and not any(
            word in entry.package + entry.name for word in arguments.words
        ):
            continue
        error = worst_error(entry)
        model, xs = make(entry, torch.float32)
        fused = loopfuse.compile(make(entry, torch.float32)[0])
        outcomes.append(outcome(loopfuse.explain(fused, xs).loops))
        speed_up = ABSENT
        if arguments.rounds:
            calls = {
                "eager": functools.partial(train, model, xs),
                "fused": functools.partial(train, fused, xs),
            }
            times = race(calls, arguments.rounds)
            speed_up = ratio(times["eager"] / times["fused"])
        table.add(entry.package, entry.name, error, speed_up, outcomes[-1])
    print(f"\n{outcomes.count('fused')} of {len(outcomes)} models fused.")


if __name__ == "__main__":
    main()
