"""Trains a compiled model on two processes with DistributedDataParallel.

Compile first, then wrap. The fused loop hands its gradients to autograd like any other op, so
they are averaged as usual.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import loopfuse

PROCESSES = 2


class LeakyRNN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ih = nn.Linear(1, width)
        self.hh = nn.Linear(width, width, bias=False)
        self.head = nn.Linear(width, 1)

    def forward(self, xs: Tensor) -> Tensor:
        h = xs.new_zeros(xs.size(1), self.hh.in_features)
        outputs = []
        for x in xs:
            h = 0.5 * h + 0.5 * torch.tanh(self.ih(x) + self.hh(h))
            outputs.append(self.head(h))
        return torch.stack(outputs)


def echo_loss(model: nn.Module, xs: Tensor, delay: int = 2) -> Tensor:
    """How well the model repeats its input a few steps later."""
    return F.mse_loss(model(xs)[delay:], xs[:-delay])


def train(rank: int) -> None:
    torch.manual_seed(rank)  # each process draws its own batches; the wrapper syncs the weights
    model = DistributedDataParallel(loopfuse.compile(LeakyRNN(32), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for update in range(201):
        loss = echo_loss(model, torch.randn(64, 16, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and update % 50 == 0:
            print(f"update {update:3}: loss {loss.item():.4f}")


def run_in_group(rank: int, meeting_file: Path, work: Callable[[int], None]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // PROCESSES))
    dist.init_process_group(
        "gloo",
        init_method=f"file://{meeting_file}",
        rank=rank,
        world_size=PROCESSES,
        timeout=timedelta(minutes=2),
    )
    try:
        work(rank)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def launch(work: Callable[[int], None]) -> None:
    """Calls `work(rank)` in each process of a new group on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_in_group, (Path(folder) / "group", work), nprocs=PROCESSES)


if __name__ == "__main__":
    launch(train)
