"""The reference models at other sizes."""

from collections.abc import Callable

import torch
from torch import nn

from workloads import Builtin, Workload


def sized(
    model: Callable[[int], nn.Module],
    steps: int,
    batch: int,
    width: int,
    layer: Callable[[int, int], nn.RNNBase] | None = None,
) -> Workload:
    return Workload(
        lambda: model(width),
        lambda: torch.randn(steps, batch, width, requires_grad=True),
        (lambda: Builtin(layer(width, width))) if layer else None,
    )
