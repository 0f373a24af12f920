"""The fuzzer's random loops at real sizes: those that take the most of eager's time"""

import dataclasses
import random
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import loopfuse
from options import Options
from table import Table, milliseconds, ratio
from timing import Call, race, seconds

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path += [str(TESTS / "fuzz"), str(TESTS / "support")]

import fuzz  # noqa: E402
import fuzz_cases  # noqa: E402

CASES, SHOWN = 80, 10
FEWEST_STEPS, MOST_STEPS, MOST_SECONDS = 8, 96, 0.08  # of an eager call
SHAPES = [[4096, 3], [512, 10], [256, 6, 6], [32, 256], [128, 512], [1, 2000], [16, 40, 64]]


def at_real_size(make: Callable[[random.Random], Any]) -> Callable[[random.Random], Any]:
    def family(rng: random.Random) -> Any:
        larger = {"shape": rng.choice(SHAPES), "most_elements": 300_000, "most_lines": 6}
        return dataclasses.replace(make(rng), sizes=[1, 3, 8, 20, 64, 200], **larger)

    return family


FAMILIES = [
    *map(at_real_size, [fuzz_cases.small] * 3 + [fuzz_cases.fields] * 2),
    fuzz_cases.images,
    fuzz_cases.heavy,
    fuzz_cases.wide,
]


def timed_call(loop: Callable[..., Any], arguments: list[Any], mode: str) -> Call:
    leaves = [leaf for leaf in pytree.tree_leaves(arguments) if leaf.requires_grad]

    def call() -> None:
        with torch.set_grad_enabled(mode == "training"):
            results = pytree.tree_leaves(loop(*arguments)[1])
        if losses := [result.square().sum() for result in results if result.requires_grad]:
            torch.autograd.grad(sum(losses), leaves, allow_unused=True)

    return call


def measure(seed: int, mode: str, rounds: int) -> tuple[float, float, str] | None:
    """None if PyTorch itself rejects the case, or takes too long over it."""
    case, given = fuzz_cases.generate(seed, FAMILIES)
    loop, (xs, *others) = fuzz.define(case), fuzz.converted(given, torch.float32)
    try:
        steps = int(len(xs) * MOST_SECONDS / seconds(timed_call(loop, [xs, *others], mode)))
    except (RuntimeError, NameError, IndexError):
        return None
    if steps < FEWEST_STEPS:
        return None
    arguments = [torch.randn(min(steps, MOST_STEPS), *xs.shape[1:], requires_grad=True), *others]
    eager = timed_call(loop, arguments, mode)
    compiled = timed_call(loopfuse.compile(loop), arguments, mode)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", loopfuse.FallbackWarning)
        times = race({"compiled": compiled, "eager": eager}, rounds)
    return times["compiled"] / times["eager"], times["eager"], f"{seed} ({case.family})"


def run(options: Options) -> None:
    for mode in options.modes:
        measured = (measure(seed, mode, min(options.rounds, 3)) for seed in range(CASES))
        results = sorted(filter(None, measured), reverse=True)
        table = Table("seed", "mode", "eager ms", "time ratio")
        for share, eager, name in results[:SHOWN]:
            table.add(name, mode, milliseconds(eager), ratio(share))
        mean = statistics.geometric_mean(share for share, _, _ in results)
        print(f"\nGeometric mean of {len(results)} loops: {ratio(mean)}\n")
