import dataclasses
import os
import pickle
import random
import subprocess
from types import ModuleType

import numpy as np
import pytest
import torch
from numpy.random import uniform

import loopfuse
from loopfuse._run.core_loop import CoreLoop
from oracle import randn
from small_models import Stateful, by_strides, line_of
from workloads import LSTM


def test_explain_a_fused_loop(tmp_path):
    report = loopfuse.explain(LSTM(6).double(), randn(12, 3, 6))
    (loop,) = report.loops
    assert (loop.fused, loop.reason, loop.line) == (True, None, line_of(LSTM.forward, "for x"))
    assert loop.file.endswith("workloads.py")
    assert "carried: c [3, 6]" in str(report) or "carried: h [3, 6]" in str(report)
    assert "ahead of the recurrence" in str(report)
    (tmp_path / "kernel.cpp").write_text(loop.source)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", tmp_path / "kernel.cpp"]
    subprocess.run(command, check=True)


def test_explain_says_why_not_and_neither_warns_nor_raises():
    (loop,) = loopfuse.explain(loopfuse.compile(by_strides, strict=True), randn(12, 3, 6)).loops
    assert not loop.fused
    assert "as_strided" in loop.reason
    assert "To fuse it" in loop.reason


@pytest.mark.parametrize("tool", [loopfuse.explain, loopfuse.verify, loopfuse.profile])
def test_tools_leave_no_trace(tool):
    model, xs = Stateful().double(), randn(12, 3, 6)
    trace, generator = model.trace, torch.get_rng_state()
    assert str(tool(model, xs))
    assert (model.h, model.calls, model.mix.weight.grad, xs.grad) == (None, 0, None, None)
    assert model.trace is trace
    assert torch.equal(torch.get_rng_state(), generator)


def test_verify_reports_every_output_and_gradient():
    report = loopfuse.verify(LSTM(6).double(), randn(12, 3, 6))
    assert report.ok
    assert set(report.gradients) == {"args[0]", "ih.weight", "ih.bias", "hh.weight"}
    assert report.outputs["output"].absolute < 1e-12


def test_verify_notices_a_wrong_kernel(monkeypatch):
    forward = CoreLoop.forward

    def spoilt(*arguments):
        *results, tape = forward(*arguments)
        return *(1.01 * result for result in results), tape

    monkeypatch.setattr(CoreLoop, "forward", spoilt)
    report = loopfuse.verify(LSTM(6).double(), randn(12, 3, 6))
    assert not report.ok
    assert report.outputs["output"].relative == pytest.approx(0.01)


def test_profile_covers_each_loop():
    model = LSTM(6).double()

    def both(xs):
        return by_strides(model(xs))

    fused, unfused = loopfuse.profile(both, randn(12, 3, 6)).loops
    assert (fused.fused, unfused.fused) == (True, False)
    for loop in (fused, unfused):
        assert min(*vars(loop.eager).values(), *vars(loop.compiled).values()) > 0
    assert line_of(by_strides, ".as_strided(") in [line for _, line, _ in unfused.lines]


def test_fused_loops_show_in_the_profiler():
    model = loopfuse.compile(LSTM(6).double(), strict=True)
    with torch.profiler.profile() as profiler:
        model(randn(12, 3, 6)).sum().backward()
    names = {event.name for event in profiler.events() if event.name.startswith("loopfuse::")}
    assert {name.endswith("forward backward") for name in names} == {True, False}


@pytest.mark.parametrize("tool", [loopfuse.explain, loopfuse.verify, loopfuse.profile])
def test_tools_leave_classes_slots_iterators_and_retained_gradients(tool):
    @dataclasses.dataclass(slots=True)
    class Log:
        calls: int = 0

    class Model(torch.nn.Module):
        calls, seen = 0, []

        def forward(self, xs, log, numbers):
            Model.calls += 1
            Model.seen.append(next(numbers))
            log.calls += 1
            return xs.sin()

    xs, log, numbers = randn(4, 3) * 2, Log(), iter([*range(99)])
    xs.retain_grad()
    tool(Model(), xs, log, numbers)
    assert (Model.calls, Model.seen, log.calls, next(numbers), xs.grad) == (0, [], 0, 0, None)


helpers = ModuleType("helpers")
helpers.generator = np.random.default_rng(0)


@pytest.mark.parametrize("tool", [loopfuse.explain, loopfuse.verify, loopfuse.profile])
def test_tools_leave_the_generators_of_python_and_numpy(tool):
    of_python, of_numpy = random.Random(0).random, np.random.default_rng(1).normal

    def loop(xs):
        h = xs[0]
        for x in xs:
            gain = np.random.uniform() + uniform() + random.random() + helpers.generator.random()
            h = torch.tanh(h * gain + x * of_python() + of_numpy())
        return h

    def states():
        own = of_python.__self__, of_numpy.__self__, helpers.generator
        return pickle.dumps([np.random.get_state(), random.getstate(), *own])

    before, report = states(), tool(loop, randn(30, 3))
    assert states() == before
    assert report.loops[0].fused
    assert tool is not loopfuse.verify or report.ok


def test_explain_a_model_that_has_kept_a_tensor_of_vmap():
    kept = []
    torch.vmap(lambda row: kept.append(row) or row)(torch.ones(2, 3))

    def run(xs):
        h = xs[0] * len(kept)
        for x in xs:
            h = (h + x).tanh()
        return h

    assert loopfuse.explain(run, torch.ones(40, 3)).loops[0].fused


def test_verify_prints_a_list_as_one_row():
    def states(xs):
        h, out = xs[0], []
        for x in xs:
            out.append(h := torch.tanh(h + x))
        return out, {"last": (h, h + 1)}

    result = loopfuse.verify(states, [torch.randn(3, requires_grad=True) for _ in range(30)])
    rows = [line.split("  ")[0] for line in repr(result).splitlines()[1:-1]]
    last = ["output[1]['last'][0]", "output[1]['last'][1]"]
    assert rows == ["output[0][:]", *last, "gradient of args[0][:]"]
    assert "output[0][29]" in result.outputs


def test_verify_compares_imaginary_parts():
    def unsteady(x):
        return x + 1j * (loopfuse._session.current.observer.wants_eager)

    assert loopfuse.verify(unsteady, torch.ones(2)).outputs["output"].absolute == 1
