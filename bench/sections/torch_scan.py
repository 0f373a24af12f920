"""Against `torch.compile` of the same step under PyTorch's `scan`"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

import loopfuse
from contestants import torch_call
from options import Options
from suite import WORKLOADS
from table import Table, milliseconds, speed_up
from timing import race


def scan_cell(model: nn.Module, xs: Tensor) -> Tensor:
    def step(state: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        h, c = model.cell(x, *state)
        return [h.clone(), c.clone()], h.clone()  # `scan` lets no output alias another

    return scan(step, [torch.zeros_like(xs[0]), torch.zeros_like(xs[0])], xs)[1]


def scan_tags(model: nn.Module, emissions: Tensor) -> Tensor:
    def step(score: Tensor, emission: Tensor) -> tuple[Tensor, Tensor]:
        score = torch.logsumexp(score[:, :, None] + model.transition, dim=1) + emission
        return score, score.clone()  # Inductor fails on a `scan` with no output

    return torch.logsumexp(scan(step, emissions[0].clone(), emissions[1:])[0], dim=1)


class Scanned(nn.Module):
    def __init__(self, model: nn.Module, loop: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loop = model, loop

    def forward(self, xs: Tensor) -> Tensor:
        return self.loop(self.model, xs)


LOOPS = {"lstm_medium": scan_cell, "lstm_stream": scan_cell, "chain_crf": scan_tags}


def run(options: Options) -> None:
    table = Table("workload", "mode", "fused ms", "over compiled scan")
    for mode in options.modes:
        for name in options.select(LOOPS):
            model, inputs = WORKLOADS[name].model(), WORKLOADS[name].inputs()
            torch.compiler.reset()
            peer = torch.compile(Scanned(model, LOOPS[name]), fullgraph=True)
            with torch.no_grad():
                torch.testing.assert_close(peer(inputs), model(inputs), rtol=1e-3, atol=1e-3)
            contestants = {"fused": loopfuse.compile(model, strict=True), "scan": peer}
            calls = {key: torch_call(each, inputs, mode) for key, each in contestants.items()}
            times = race(calls, options.rounds)
            table.add(name, mode, milliseconds(times["fused"]), speed_up(times, "scan"))
