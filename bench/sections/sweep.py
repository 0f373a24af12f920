"""Speed-up of an LSTM over eager as length, batch and width vary"""

import loopfuse
from contestants import torch_call
from options import Options
from sizes import sized
from table import Table, speed_up
from timing import race
from workloads import LSTM

# Steps, batch, width. The widest are short, to keep each call under a second.
SIZES = [
    *((steps, 16, 128) for steps in (4, 16, 128, 2048)),
    *((16, batch, 128) for batch in (1, 2, 128, 2048)),
    *((16, 16, width) for width in (4, 32, 512, 2048)),
    (16, 1, 512),
    (16, 1, 2048),
    (4, 256, 1024),
]
MOST_ROUNDS = 3


def run(options: Options) -> None:
    table = Table("steps", "batch", "width", *options.modes)
    for size in SIZES:
        workload = sized(LSTM, *size)
        model, inputs = workload.model(), workload.inputs()
        # Not strict: choosing to stay eager is one way of being no slower.
        models = {"fused": loopfuse.compile(model), "eager": model}
        gains = []
        for mode in options.modes:
            calls = {name: torch_call(each, inputs, mode) for name, each in models.items()}
            gains.append(speed_up(race(calls, min(options.rounds, MOST_ROUNDS)), "eager"))
        table.add(*size, *gains)
