"""Times contestants in turns, so that a change in the machine's speed reaches all of them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Call = Callable[[], object]
Result = TypeVar("Result")

TURN_SECONDS = 0.03
# Idle workers spin for a while before they sleep, and would slow the next library's.
SETTLE_SECONDS = 0.02


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turn(call: Call) -> float:
    time.sleep(SETTLE_SECONDS)
    samples = [seconds(call)]
    deadline = time.perf_counter() + (TURN_SECONDS if samples[0] < 3 * TURN_SECONDS else 0)
    while time.perf_counter() < deadline:
        samples.append(seconds(call))
    # A short first call mostly pays for waking threads and refilling caches.
    return statistics.median(samples[1:] or samples)


def race(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """The median seconds of each call, after one untimed call that compiles it."""
    for call in calls.values():
        call()
    turns = [{name: take_turn(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
