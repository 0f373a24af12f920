"""The first training step of a fresh process, with an empty kernel cache"""

import os
import tempfile
from unittest import mock

import torch

import loopfuse
from contestants import torch_call
from options import Options
from suite import WORKLOADS
from table import Table
from timing import in_fresh_process, seconds


def first_step(name: str, threads: int) -> tuple[float, int]:
    torch.set_num_threads(threads)
    model, inputs = WORKLOADS[name].model(), WORKLOADS[name].inputs()
    taken = seconds(lambda: torch_call(loopfuse.compile(model, strict=True), inputs, "training")())
    return taken, loopfuse.stats().compiles


def run(options: Options) -> None:
    table = Table("workload", "seconds", "kernels built")
    for name in options.select(WORKLOADS):
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, LOOPFUSE_CACHE=cache),
        ):
            taken, compiles = in_fresh_process(first_step, name, options.threads)
        table.add(name, f"{taken:.1f}", compiles)
