"""The generated CUDA source and the launch code, against eager: on the emulator, or on a GPU."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loopfuse
import op_cases
import workloads as w
from cuda_models import Lookup
from loopfuse._run.core_loop import CoreLoop
from oracle import assert_fuses, assert_same, randn
from small_workloads import cases

pytest_plugins = ["cuda_fixtures"]


def limit_chunks(monkeypatch, chunk_bytes):
    resources = CoreLoop.resources

    def limited(*arguments):
        return dataclasses.replace(resources(*arguments), chunk_bytes=chunk_bytes)

    monkeypatch.setattr(CoreLoop, "resources", limited)


pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("model", "xs"), list(cases()))
@pytest.mark.one_in(3)
def test_workloads_match_eager(monkeypatch, model, xs):
    where = torch.get_default_device()
    model, xs = model.to(where), xs.to(where).detach().requires_grad_(xs.requires_grad)
    assert_fuses(model, xs, eager_steps=0, calls=1)
    limit_chunks(monkeypatch, 40_000)  # a few steps
    assert_fuses(model, xs, eager_steps=0, calls=1)
    assert_fuses(model, xs, eager_steps=0, calls=1, memory="low")


@pytest.mark.parametrize("function", op_cases.CASES)
@pytest.mark.one_in(4)
def test_ops_match_eager(function, device):
    if function is op_cases.hard_activations and device.type == "cuda":
        pytest.skip("eager's sixth is a float there even for doubles, so it is no oracle")
    op_cases.check_case(function)


def test_host_calls():
    op_cases.check_case(op_cases.with_host_calls, host_calls=4)


def test_a_singular_matrix_raises_what_eager_raises():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.linalg.solve(x, h)
        return h

    xs = randn(9, 3, 3, grad=False)
    xs[5, 1] = 0
    with pytest.raises(torch.linalg.LinAlgError):
        loopfuse.compile(loop, strict=True)(xs)


def test_rows_that_add_into_one_table():
    assert_fuses(Lookup().double(), torch.randint(3, (6, 5)), calls=1)


def test_strided_and_broadcast_inputs(monkeypatch):
    width = 21
    model = w.LSTM(width).double()
    limit_chunks(monkeypatch, 1000 * width)
    assert_fuses(model, randn(width, 3, 7).permute(2, 1, 0).detach().requires_grad_(), calls=1)
    assert_fuses(model, randn(3, 7, width).transpose(0, 1).detach().requires_grad_(), calls=1)
    assert_fuses(model, randn(1, 1, width).expand(7, 3, width).detach().requires_grad_(), calls=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_types_are_about_as_accurate_as_eager(dtype):
    torch.manual_seed(0)
    model = w.LSTM(21).to(dtype)
    xs, cotangent = torch.randn(2, 9, 3, 21, dtype=dtype)

    def results(model, xs):
        ys = model(xs.requires_grad_())
        return ys, *torch.autograd.grad(ys, [xs, *model.parameters()], cotangent.to(ys))

    exact = results(copy.deepcopy(model).double(), xs.double())
    eager, fused = results(model, xs), results(loopfuse.compile(model, strict=True), xs)
    for want, theirs, ours in zip(exact, eager, fused, strict=True):
        assert ours.dtype == dtype
        # Halves are rounded once and not at every op, so they must do better than eager.
        allowed = (theirs - want).norm()
        if dtype == torch.float32:
            allowed = 3 * allowed + torch.finfo(dtype).eps * want.norm()
        assert (ours - want).norm() <= allowed


def test_the_dropout_that_pytorch_uses_on_a_gpu():
    def step(h, x):
        kept, mask = torch.native_dropout(h * 0 + x, 0.25, True)
        return kept, (kept, mask)

    xs = randn(20, 4, 50)
    _, (kept, mask) = loopfuse.scan(step, xs[0] * 0, xs, strict=True)
    assert_same(kept, xs * mask / 0.75)
    assert 0.7 < mask.double().mean() < 0.8


def test_halves_accumulate_in_float32():
    ones = torch.ones(300, 2, 8, dtype=torch.bfloat16)  # eager stops counting at 256
    total, _ = loopfuse.scan(lambda h, x: (h + x, None), ones[0] * 0, ones, strict=True)
    assert_same(total, torch.full_like(ones[0], 300))


def test_the_first_run_under_other_modes():
    model, xs = w.LSTM(21).double(), randn(6, 3, 21)
    fused = loopfuse.compile(model, strict=True)
    with torch.inference_mode():
        assert_same(fused(xs), model(xs))
    expected = torch.autograd.grad(model(xs).sum(), xs)
    state = torch.get_rng_state()
    assert_same(torch.autograd.grad(checkpoint(fused, xs, use_reentrant=False).sum(), xs), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_backward_on_a_thread_with_no_context():
    model, xs = w.LSTM(21).double(), randn(6, 3, 21)
    loss = loopfuse.compile(model, strict=True)(xs).sum()
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert_same(xs.grad, torch.autograd.grad(model(xs).sum(), xs)[0])
