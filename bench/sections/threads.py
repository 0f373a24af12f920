"""One thread against several"""

from functools import partial

import torch

import loopfuse
from contestants import torch_call
from options import Options
from suite import WORKLOADS
from table import Table, milliseconds, ratio
from timing import Call, race


def with_threads(threads: int, call: Call) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    call()


def run(options: Options) -> None:
    table = Table("workload", "mode", "1 thread, ms", f"{options.threads} threads, ms", "speed-up")
    counts = {"one": 1, "all": options.threads}
    for mode in options.modes:
        for name in options.select(WORKLOADS):
            model = loopfuse.compile(WORKLOADS[name].model(), strict=True)
            call = torch_call(model, WORKLOADS[name].inputs(), mode)
            calls = {key: partial(with_threads, count, call) for key, count in counts.items()}
            one, several = race(calls, options.rounds).values()
            table.add(name, mode, milliseconds(one), milliseconds(several), ratio(one / several))
    torch.set_num_threads(options.threads)
