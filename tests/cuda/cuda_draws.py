"""On a GPU too, a seed gives eager's random numbers. For a GPU, or for host_device.py."""

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from cuda_models import on_the_gpu
from oracle import assert_same, assert_same_use, outcome, randn

pytestmark = pytest.mark.filterwarnings("error::loopfuse.FallbackWarning")

DRAWS = {
    "ahead": lambda x, h: F.dropout(x, 0.3) + torch.randn_like(h) * torch.rand(4).to(h.device),
    "strided": lambda x, h: F.dropout(x.T, 0.5).T + F.dropout(x[:, ::2], 0.2).sum(),
    "bernoulli": lambda x, h: torch.bernoulli(h.sigmoid()) + F.dropout(x, 0.5),
    "bernoulli_": lambda x, h: torch.empty_like(h).bernoulli_(x[0].sigmoid()),
    "poisson": lambda x, h: torch.poisson(h.exp()),
    "gamma": lambda x, h: torch.distributions.Gamma(h.exp(), 1.0).rsample(),
}


def noisy(draw, xs, h, w):
    for x in xs:
        h = torch.tanh(torch.tanh(h @ w + draw(x, h)) @ w)
    return h


def arguments(steps=40):
    return on_the_gpu([randn(steps, 3, 4), randn(3, 4), randn(4, 4)])


def with_the_next_number(loop, *args):
    return outcome(loop, args), torch.rand(1, device="cuda")


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_numbers_are_eagers(draw):
    assert_same_use(noisy, lambda loop: with_the_next_number(loop, draw, *arguments()))


def test_steps_past_a_break_take_no_numbers():
    def loop(xs, h, w):
        for x in xs:
            h = torch.tanh(h @ w + F.dropout(x, 0.3))
            if (x + h).sum() > 50:
                break
        return h

    def use(loop):
        xs, h, w = arguments(60)
        late = (torch.arange(60, device="cuda") == 45)[:, None, None]
        return with_the_next_number(loop, xs + 100 * late, h, w)

    assert_same_use(loop, use)


def test_a_pass_that_is_not_fused_draws_the_same():
    """As in a checkpoint, whose first pass has no gradients and so may be too short to fuse."""
    fused, args = loopfuse.compile(noisy), arguments(6)
    torch.manual_seed(0)
    with torch.no_grad():
        expected = noisy(DRAWS["ahead"], *args)
    torch.manual_seed(0)
    before = loopfuse.stats().fused_steps
    assert_same(fused(DRAWS["ahead"], *args).detach(), expected)
    assert loopfuse.stats().fused_steps > before


def dropout_by_layout(tensor, rate, train):
    """As on a GPU, each thread takes as many elements as it can load at once."""
    count, width = tensor.numel(), 2 if torch.empty_like(tensor).stride() == tensor.stride() else 1
    width = 1 if tensor.storage_offset() % 2 or count % 2 else width
    numbers = torch.rand(count, 2, device="cuda")[: count // width, :width].flatten()
    mask = torch.empty_like(tensor, dtype=torch.bool)
    (mask.as_strided([count], [1]) if width > 1 else mask).copy_(
        (numbers > rate).view([count] if width > 1 else tensor.shape)
    )
    return tensor * mask / (1 - rate), mask


@pytest.fixture
def with_a_gpus_dropout():
    with torch.library._scoped_library("aten", "IMPL") as library:
        if torch.version.cuda is None:
            library.impl("native_dropout", dropout_by_layout, "CUDA")
        yield


@pytest.mark.usefixtures("with_a_gpus_dropout")
@pytest.mark.parametrize(
    "draw",
    [
        DRAWS["strided"],
        lambda x, h: F.dropout(x.flatten()[1:5], 0.5),
        lambda x, h: F.dropout(x, 0.5) + F.dropout(h, 0.5),
    ],
)
def test_masks_follow_the_layout_as_eagers_do(draw):
    def use(loop):
        xs, h, w = arguments()
        with_gaps = torch.cat([xs, xs], 2)[:, :, :4]
        calls = [(xs, h), (with_gaps, h), (xs, h[:1].expand(3, 4))]
        return [loop(draw, *call, w) for call in calls]

    assert_same_use(noisy, use)


def test_a_custom_operator_that_draws_is_refused(monkeypatch):
    generator = torch.Generator("cuda")
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))

    @torch.library.custom_op("cuda_draws::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.randn(x.shape, generator=generator, device=x.device).to(x)

    with pytest.raises(loopfuse.CaptureError, match="cuda_draws::noise draws random numbers"):
        loopfuse.compile(noisy, strict=True)(lambda x, h: noise(x.detach()), *arguments())
