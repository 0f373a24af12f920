"""DistributedDataParallel around a compiled model."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import loopfuse
from distributed import PROCESSES, LeakyRNN, echo_loss, launch


def compare_with_one_process(rank):
    torch.manual_seed(0)
    eager = LeakyRNN(24).double()
    parallel = DistributedDataParallel(loopfuse.compile(copy.deepcopy(eager), strict=True))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (eager, parallel)]
    # The wrapper regroups its gradients after the first pass, and fails on the next if one is lost.
    for _ in range(3):
        xs = torch.randn(40, 3 * PROCESSES, 1, dtype=torch.float64)
        echo_loss(eager, xs).backward()
        echo_loss(parallel, xs.chunk(PROCESSES, dim=1)[rank]).backward()
        for actual, expected in zip(parallel.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-10, atol=1e-10)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert loopfuse.stats().fused_steps > 0


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_gradients_equal_those_of_one_eager_process():
    launch(compare_with_one_process)
