"""What people write in a step for a GPU's sake. None of it needs one."""

import pytest
import torch

import loopfuse
from oracle import assert_fuses, fusing, outcome, randn


def looped(step, xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = 0.5 * h + step(h @ w + x)
    return h


def spike(**options):
    class Spike(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", **options)
        def forward(ctx, voltage):
            ctx.save_for_backward(voltage)
            return voltage.tanh()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2

    return Spike.apply


@torch.autocast("cpu", enabled=False)
def decorated(h):
    return (h.float() @ torch.eye(h.size(1))).tanh()


def with_the_older_class(h):
    with torch.cpu.amp.autocast(enabled=False):
        return (h.float() @ torch.eye(h.size(1))).tanh()


STEPS = [spike(), spike(cast_inputs=torch.float32), decorated, with_the_older_class]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("step", STEPS)
def test_the_dtypes_under_autocast_are_eagers(step):
    args = [step, torch.randn(12, 3, 4).requires_grad_(), (torch.randn(4, 4) / 4).requires_grad_()]
    with torch.autocast("cpu"):
        expected = outcome(looped, args)
        with fusing(12):
            found = outcome(loopfuse.compile(looped, strict=True), args)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)  # eager rounds to bfloat16


def test_a_custom_function_that_is_ready_for_autocast():
    assert_fuses(looped, spike(cast_inputs=torch.float32), randn(12, 3, 4), randn(4, 4))


def test_ranges_for_nvidias_profiler(monkeypatch):
    """PyTorch's CPU build has none, so eager gets ones that do nothing."""
    for name in ("rangePushA", "rangePop", "markA"):
        monkeypatch.setattr(torch.cuda.nvtx._nvtx, name, lambda *_: 0)

    def step(h):
        torch.cuda.nvtx.range_push("outer")
        with torch.cuda.nvtx.range("inner {}", 1):
            torch.cuda.nvtx.mark("here")
            h = h.tanh()
        torch.cuda.nvtx.range_pop()
        return h

    assert_fuses(looped, step, randn(12, 3, 4), randn(4, 4))
