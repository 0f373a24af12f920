"""What loopfuse leaves alone in the process that uses it."""

import collections
import gc
import random
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import loopfuse
from loopfuse._quiet import quietly
from loopfuse._source.parsing import parse
from oracle import randn

FORKS = """
import multiprocessing, torch, loopfuse

def simulate(v):  # so small that eager never starts PyTorch's threads
    for _ in range(2000):
        v = v + 0.01 * (v - v * v * v / 3 + 0.5)
    return v

def work():
    assert torch.equal(compiled(v), first)
    torch.ones(1000, 1000).exp().sum()

torch.set_num_threads(2)
compiled, v = loopfuse.compile(simulate, strict=True), torch.zeros(16, 100)
for _ in range(2):
    first = compiled(v)
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
"""


def test_a_forked_worker_finishes(tmp_path):
    (tmp_path / "forks.py").write_text(FORKS)
    subprocess.run([sys.executable, tmp_path / "forks.py"], check=True)


def test_threads_leave_the_warning_filters_alone():
    @loopfuse.compile
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x.lgamma())
        return h

    def work(first):
        for batch in range(first, first + 6):
            loop(randn(30, batch, 4))

    filters, contents = warnings.filters, list(warnings.filters)
    threads = [threading.Thread(target=work, args=(2 + 6 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert warnings.filters is filters
    assert filters == contents


def test_other_threads_get_their_warnings_meanwhile():
    with pytest.warns(UserWarning) as caught, quietly():
        warnings.warn("hidden", stacklevel=1)
        thread = threading.Thread(target=warnings.warn, args=("shown",))
        thread.start()
        thread.join()
    assert [str(warning.message) for warning in caught] == ["shown"]


def test_a_warning_of_pytorchs_inside_a_step_is_given():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = h.tanh() + nn.functional.mse_loss(h, x[:, :1])
        return h

    with pytest.warns(UserWarning, match="target size"):
        loopfuse.compile(loop, strict=True)(randn(12, 3, 4))


class Factories(collections.OrderedDict):
    def __getitem__(self, name):
        return super().__getitem__(name)()

    def __setitem__(self, name, value):
        WRITES.append(name)
        super().__setitem__(name, value)


WRITES = []
TABLE = Factories(tanh=nn.Tanh)
COUNTS = collections.Counter(calls=5)


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.array = collections.deque([1], 3), np.zeros(2)
        self.sources = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def forward(self, xs):
        self.recent.append(torch.rand(1, generator=self.sources[0]))
        self.array += self.sources[1].random() + self.sources[2].random()
        COUNTS["calls"] += 1
        h, activation = xs[0], TABLE["tanh"]
        for x in xs:
            h = activation(h + x)
        return h


@pytest.mark.parametrize("tool", [loopfuse.explain, loopfuse.verify, loopfuse.profile])
def test_tools_change_nothing(tool):
    model, fresh, xs = Busy(), Busy(), randn(20, 2, 3)
    WRITES.clear()
    tool(model, xs)
    assert (WRITES, dict.get(TABLE, "tanh"), dict(COUNTS)) == ([], nn.Tanh, {"calls": 5})
    assert (list(model.recent), model.array.tolist()) == ([1], [0, 0])
    assert torch.equal(model.sources[0].get_state(), fresh.sources[0].get_state())
    assert [s.random() for s in model.sources[1:]] == [s.random() for s in fresh.sources[1:]]


def test_threads_parse_at_once():
    def parse_at(depth):
        return parse_at(depth - 1) if depth else len(parse("x = [y]\n" * 3000).body)

    def let_others_run(phase, details):
        time.sleep(1e-4)

    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(parse_at, range(8))) == [3000] * 8
    finally:
        gc.callbacks.remove(let_others_run)
