"""Steps that mix `cuda` tensors with numbers and CPU tensors. For a GPU, or for host_device.py."""

import math

import pytest
import torch

import loopfuse
from oracle import assert_same, outcome, randn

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


def only_the_state(h, x, t):
    return h, [h]


def test_a_number_is_not_copied_to_the_gpu():
    """A copy would wait for all the work that is queued."""
    fused, args = loopfuse.compile(unrolled, strict=True), arguments()
    fused(only_the_state, *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        fused(only_the_state, *args)
    assert "aten::_to_copy" not in {event.name for event in profiler.events()}


def dropout(h, x, t):
    return torch.nn.functional.dropout(h, 0.3), [h]


def test_verify_draws_eagers_dropout_masks():
    verification = loopfuse.verify(unrolled, dropout, *arguments())
    assert verification.ok
    assert verification.loops[0].fused


def test_verify_uses_no_tf32():
    def check_precision():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"

    loopfuse.verify(check_precision)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_verify_under_another_default_device():
    """A GPU refuses the CPU's generator. The meta device fails likewise, and needs no GPU."""
    x = randn(3)
    with torch.device("meta"):
        assert loopfuse.verify(lambda x: x * 2, x).gradients


def attends_to_its_history(xs, weight, rate):
    history = [xs[0]]
    for x in xs:
        history.append(torch.tanh(torch.stack(history).mean(0) @ weight * rate + x))
    return history[-1]


def updates_live_rows(xs, weight, rate):
    h = torch.zeros_like(xs[0])
    for x in xs:
        live = x[:, 0] > 0
        h = h.clone()
        h[live] = torch.tanh(h[live] @ weight * rate + x[live])
    return h


def shrinks_its_batch(xs, weight, rate):
    h = torch.zeros_like(xs[0])
    for t, rows in enumerate([3] * 5 + [2] * 4 + [1] * 3):
        h = torch.cat([torch.tanh(h[:rows] @ weight * rate + xs[t, :rows]), h[rows:]])
    return h


@pytest.mark.parametrize("loop", [attends_to_its_history, updates_live_rows, shrinks_its_batch])
def test_sizes_that_change_between_steps_fall_back_with_a_warning(loop):
    args = arguments()
    with pytest.warns(loopfuse.FallbackWarning, match="changes its size"):
        found = outcome(loopfuse.compile(loop), args)
    assert_same(found, outcome(loop, args))
