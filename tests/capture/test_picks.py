"""Steps that each pick another layer, parameter or entry."""

import pytest
import torch
from torch import nn

import loopfuse
from oracle import assert_fuses, assert_same, fallbacks, fate_when_right, fusing, randn

STEPS, WIDTH = 30, 4


class Picks(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.state = step, torch.zeros(WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(STEPS))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(STEPS))
        self.gains = nn.ParameterList(torch.randn(WIDTH) for _ in range(STEPS))
        self.table = {t: {"gain": randn(WIDTH, grad=False)} for t in range(STEPS)}
        self.rates = {t: 0.1 * t for t in range(STEPS)}
        self.listed = list(self.layers)
        for t in range(STEPS):
            self.register_buffer(f"mean_{t}", torch.zeros(WIDTH))
            self.register_buffer(f"var_{t}", torch.ones(WIDTH))
        self.double()

    def forward(self, xs):
        h, ys = xs[0], []
        for t, x in enumerate(xs):
            h = torch.tanh(x + self.step(self, t, h))
            ys.append(h)
        return torch.stack(ys), [buffer.clone() for buffer in self.buffers()]


def by_name(self, t, h):
    mean, variance = getattr(self, f"mean_{t}"), getattr(self, f"var_{t}")
    return nn.functional.batch_norm(h, mean, variance, training=self.training)


FUSING = {
    "module list": lambda self, t, h: self.layers[t](h),
    "twice": lambda self, t, h: self.layers[t](self.layers[t](h)),
    "in turn": lambda self, t, h: self.layers[t % 3](h),
    "beside a fixed one": lambda self, t, h: self.layers[t](h) * self.layers[0](h),
    "plain list": lambda self, t, h: self.listed[-1 - t](h),
    "parameter list": lambda self, t, h: self.gains[t] * h,
    "dict": lambda self, t, h: self.table[t]["gain"] * h * self.rates[t],
    "batch norms": lambda self, t, h: self.norms[t](h),
    "statistics by name": by_name,
}


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("step", FUSING.values(), ids=FUSING)
@pytest.mark.one_in(2)
def test_fuses(step, is_training):
    assert_fuses(Picks(step).train(is_training), randn(STEPS, 5, WIDTH))


def picks_its_own_write(self, t, h):
    self.state = h.mean(0)
    return getattr(self, ["mean_1", "mean_2", "state"][t // 10])


def writes_what_it_picks(self, t, h):
    self.table[(t + 1) % STEPS]["gain"] = h[0].detach()
    return self.table[t]["gain"] * h


def writes_through_a_fixed_path(self, t, h):
    self.table[20]["gain"] = h[0].detach()
    return self.table[t]["gain"] * h


def edits_through_a_fixed_path(self, t, h):
    self.mean_20.add_(1)
    return getattr(self, f"mean_{t}") + h


@pytest.mark.parametrize(
    "step",
    [
        picks_its_own_write,
        writes_what_it_picks,
        writes_through_a_fixed_path,
        edits_through_a_fixed_path,
        lambda self, t, h: self.norms[t % 3](h),
        lambda self, t, h: self.norms[min(t, 20)](h),
    ],
)
@pytest.mark.one_in(3)
def test_what_steps_share_is_right(step):
    fate_when_right(Picks(step), randn(STEPS, 5, WIDTH))


def test_a_change_to_one_of_the_objects_shows():
    model, xs = Picks(FUSING["module list"]), randn(STEPS, 5, WIDTH)
    compiled = loopfuse.compile(model, strict=True)
    compiled(xs)
    model.layers[7] = nn.Linear(WIDTH, WIDTH, bias=False).double()
    model.layers[20].register_forward_hook(lambda layer, args, result: 2 * result)
    with fusing(STEPS - 2):
        assert_same(compiled(xs), model(xs))


def test_a_stack_of_large_layers_is_left_alone():
    def deep(x, layers):
        for depth in range(len(layers)):
            x = layers[depth](x).tanh()
        return x

    layers = [nn.Linear(128, 128).double() for _ in range(20)]
    before = loopfuse.stats().fused_steps
    with fallbacks() as messages:
        loopfuse.compile(deep, strict=True)(randn(128), layers)
    assert (messages, loopfuse.stats().fused_steps) == ([], before)
