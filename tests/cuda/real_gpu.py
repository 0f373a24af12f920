"""What no emulator can show: PyTorch's streams, graphs and TF32. `make gpu-check` runs it."""

import copy

import pytest
import torch
from torch import nn

import loopfuse
import workloads as w
from cuda_models import Leaky, Lookup, SpikingImages
from oracle import assert_same, fallbacks, fusing, outcome, randn

# One for each way to run a recurrence.
SCHEDULES = [
    pytest.param(lambda: Leaky(40), (20, 3, 40), id="per element"),
    pytest.param(lambda: w.LSTM(40), (20, 3, 40), id="in a block"),
    pytest.param(lambda: w.LSTM(300), (20, 3, 300), id="in a crew"),
    pytest.param(lambda: w.LSTM(300), (4, 3000, 300), id="by launches"),
]


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.device("cuda"):
        yield


@pytest.mark.parametrize(("make", "shape"), SCHEDULES)
def test_work_goes_to_the_current_stream(make, shape):
    model, xs = make().double(), randn(*shape)
    expected, fused = outcome(model, [xs]), loopfuse.compile(model, strict=True)
    outcome(fused, [xs])
    late = torch.zeros_like(xs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read zeros
        late.copy_(xs.detach())
        assert_same(outcome(fused, [late.requires_grad_()]), expected)


def train(model, xs):
    outputs = model(xs)
    return outputs.detach(), torch.autograd.grad(outputs.sin().sum(), list(model.parameters()))


def replayed(model, example, xs, warms_up=True):
    """What a graph that was captured with `example` gives for `xs`."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model if warms_up else loopfuse._compile.uncompiled(model), example)
    with torch.cuda.graph(graph, stream=side):
        results = train(model, example)
    example.copy_(xs)
    graph.replay()
    return results


@pytest.mark.parametrize(("make", "shape"), SCHEDULES)
def test_a_users_graph_holds_the_kernels(make, shape):
    model, (example, xs) = make().double(), randn(2, *shape, grad=False)
    expected = train(copy.deepcopy(model), xs)
    with fusing(at_least=2 * len(xs)):
        assert_same(replayed(loopfuse.compile(model, strict=True), example, xs), expected)


class Stepping(Leaky):
    def forward(self, xs):
        h = torch.zeros_like(xs[0])
        for t, x in enumerate(xs):
            h = torch.tanh(self.decay * h + x / (t + 1.5))
        return h


class LastOutput(Leaky):
    def forward(self, xs):
        outputs = [torch.zeros_like(xs[0])]
        for x in xs:
            outputs.append(torch.tanh(self.decay * outputs[-1] + x))
        return outputs[-2]


class Dropping(Leaky):
    def forward(self, xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = torch.tanh(self.decay * h + x + 0 * nn.functional.dropout(h))
        return h


@pytest.mark.parametrize("kind", [LastOutput, Dropping])
def test_more_that_a_graph_can_hold(kind):
    model, (example, xs) = kind(8).double(), randn(2, 20, 3, 8, grad=False)
    expected = train(copy.deepcopy(model), xs)
    assert_same(replayed(loopfuse.compile(model, strict=True), example, xs), expected)


@pytest.mark.parametrize(
    ("make", "draw", "warms_up", "cause"),
    [
        (Lookup, lambda: torch.randint(3, (40, 5)), True, "checking the step's indices"),
        (lambda: Stepping(8), lambda: randn(40, 3, 8, grad=False), True, "numbers from the CPU"),
        (lambda: Leaky(9), lambda: randn(40, 3, 9, grad=False), False, "has not been run"),
    ],
)
def test_what_would_wait_stays_out_of_a_graph(make, draw, warms_up, cause):
    model, xs = make().double(), draw()
    expected = train(copy.deepcopy(model), xs)
    with fallbacks() as messages:
        assert_same(replayed(loopfuse.compile(model), draw(), xs, warms_up), expected)
    assert [cause in message for message in messages] == [True]
    with fusing():
        assert_same(train(loopfuse.compile(model, strict=True), xs), expected)


@pytest.mark.usefixtures("ends_without_tf32")
def test_products_follow_the_tf32_setting():
    model, xs = w.LSTM(256), torch.randn(16, 64, 256)
    exact, fused = copy.deepcopy(model).double()(xs.double()), loopfuse.compile(model, strict=True)
    assert (fused(xs) - exact).abs().max() < 5e-6
    torch.backends.cuda.matmul.allow_tf32 = True
    assert 2e-5 < (fused(xs) - exact).abs().max() < 5e-3


@pytest.mark.parametrize("channels", range(5, 8))
def test_cudnns_tf32_does_not_fail_a_spiking_kernel(channels):
    assert torch.backends.cudnn.allow_tf32
    train(
        loopfuse.compile(SpikingImages(8 * channels), strict=True),
        torch.randn(8, 4, 8 * channels, 16, 16),
    )
