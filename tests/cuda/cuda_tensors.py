"""Steps that mix `cuda` tensors with numbers and CPU tensors. For a GPU, or for host_device.py."""

import math
import os

import pytest
import test_histories
import test_selections
import torch

import loopfuse
from cuda_models import on_the_gpu
from loop_cases import cases
from oracle import assert_same, assert_same_use, fusing, outcome, randn

pytestmark = pytest.mark.filterwarnings("error::loopfuse.FallbackWarning")


def unrolled(step, xs, weight, rate):
    h, outputs = torch.zeros_like(xs[0]), []
    for t in range(len(xs)):
        h, y = step(torch.tanh(h @ weight * rate + xs[t]), xs[t], t)
        outputs.append(y)
    return h, [torch.stack(column) for column in zip(*outputs)]


def arguments():
    xs, weight = (randn(*shape, grad=False).to("cuda") for shape in [(12, 3, 4), (4, 4)])
    return xs.requires_grad_(), weight.requires_grad_(), 0.5


def numbers_beside_ops_that_pytorch_runs(h, x, t):
    h = h + torch.lgamma(x * x + (t + 1) * 0.1) * math.sin(t)
    return h, [torch.lgamma(h * h + 1) * (t * 0.5)]


def work_on_the_cpu(h, x, t):
    phases = torch.arange(4, dtype=h.dtype) * t
    return h[:, [1, 0, 3, 2]] + phases.to(h.device), [h.cpu(), phases]


def tensors_made_from_numbers(h, x, t):
    h = (h * x.new_tensor([0.5]) + torch.full_like(x, t).sin()).clamp(min=-0.1 * t)
    return h, [torch.full_like(x, t), torch.tensor(0.5, device=x.device)]


@pytest.mark.parametrize(
    "step", [numbers_beside_ops_that_pytorch_runs, work_on_the_cpu, tensors_made_from_numbers]
)
def test_values_gradients_and_devices_are_eagers(step):
    args = [step, *arguments()]
    assert_same(outcome(loopfuse.compile(unrolled, strict=True), args), outcome(unrolled, args))


def test_a_number_on_the_cpu_keeps_its_tangent():
    def tangent(loop, device):
        xs, weight = (tensor.detach().to(device) for tensor in inputs)
        rate = torch.tensor(0.5, dtype=torch.float64)

        def last(rate):
            return loop(lambda h, x, t: (h, []), xs, weight, rate)[0]

        return torch.func.jvp(last, (rate,), (torch.ones_like(rate),))[1].cpu()

    inputs = arguments()[:2]
    with fusing():
        assert_same(tangent(loopfuse.compile(unrolled), "cuda"), tangent(unrolled, "cpu"))


def precisions():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    newer = [setting.fp32_precision == "tf32" for setting in (cudnn.conv, cudnn.rnn, matmul)]
    return [*newer, cudnn.allow_tf32, matmul.allow_tf32]


@pytest.mark.usefixtures("ends_without_tf32")
def test_verify_uses_no_tf32():
    def check_precisions():
        assert not any(precisions())

    torch.backends.cuda.matmul.allow_tf32 = True
    loopfuse.verify(check_precisions)
    assert all(precisions())


def test_verify_under_another_default_device():
    """A GPU refuses the CPU's generator. The meta device fails likewise, and needs no GPU."""
    x = randn(3)
    with torch.device("meta"):
        assert loopfuse.verify(lambda x: x * 2, x).gradients


def with_sizes_by_step():
    """The emulator is slow to build for, so it takes every third."""
    stride = 1 if os.environ.get("LOOPFUSE_TEST_GPU") == "1" else 3
    for module in (test_histories, test_selections):
        for case in cases(vars(module), "loop_")[::stride]:
            yield pytest.param(*case.values, module.arguments, id=case.id)


@pytest.mark.parametrize(("loop", "draw"), list(with_sizes_by_step()))
def test_sizes_that_change_between_steps(loop, draw):
    args = on_the_gpu(draw())
    with fusing(at_least=len(args[0]) // 2):
        assert_same_use(loop, lambda loop: outcome(loop, args))


def attends(xs, source, weight):
    h = torch.zeros_like(xs[0])
    for x in xs:
        weights = (source @ h[..., None]).softmax(1)
        h = torch.tanh((weights * (source @ weight)).sum(1) + x)
    return h


def test_a_source_of_any_length_needs_one_more_build():
    fused, builds = loopfuse.compile(attends, strict=True), []
    for length in (7, 11, 40, 2, 300):
        args = on_the_gpu([randn(9, 3, 5), randn(3, length, 5), randn(5, 5)])
        assert_same(outcome(fused, args), outcome(attends, args))
        builds.append(loopfuse.stats().compiles)
    assert builds[1] == builds[-1]
