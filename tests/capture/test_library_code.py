"""Python as libraries write it: attribute hooks, identities, distributions, NumPy and `.data`."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.autograd import Variable

import loopfuse
from oracle import assert_fuses, assert_same, assert_same_use, fate_when_right, fusing, randn

STEPS = 30


def arguments():
    return randn(STEPS, 2, 3), randn(2, 3)


def loop_of(step):
    def loop(xs, h):
        states = []
        for x in xs:
            h = step(x, h).tanh()
            states.append(h)
        return states

    return loop


def gradients(loop):
    xs, h = arguments()
    states = loop(xs, h)
    return states, torch.autograd.grad(sum(states).sum(), xs), torch.rand(2)


def assert_follows(step, *changes, at_least=STEPS - 2):
    """It fuses and equals eager, at first and after each change."""
    loop = loop_of(step)
    for change in (lambda: None, *changes):
        change()
        with fusing(at_least):
            assert_same_use(loop, gradients)


class Config:
    def __init__(self):
        self.decay, self.other, self.aliases = 0.5, 0.25, {"rate": "decay"}

    def __getattribute__(self, name):
        return super().__getattribute__(super().__getattribute__("aliases").get(name, name))

    def __getattr__(self, name):
        return len(name)


class Proxy:
    def __init__(self, inner):
        object.__setattr__(self, "inner", inner)

    def __getattribute__(self, name):
        if name == "__class__":
            return Proxy
        return getattr(object.__getattribute__(self, "inner"), name)


def test_an_override_of_getattribute():
    config = Config()
    proxy = Proxy(config)
    assert_follows(
        lambda x, h: h * config.rate + x / config.missing + proxy.rate,
        lambda: setattr(config, "decay", -0.5),
        lambda: config.aliases.update(rate="other"),
        lambda: object.__setattr__(proxy, "inner", Config()),
    )


def test_whether_two_objects_are_one():
    layers = [nn.Tanh(), nn.Tanh()]
    assert_follows(
        lambda x, h: x + (h if layers[0] is layers[1] else -h) + (layers[0] != layers[1]),
        lambda: layers.__setitem__(1, layers[0]),
        lambda: layers.__setitem__(1, nn.Tanh()),
    )


@pytest.mark.parametrize("kind", [list, tuple])
def test_two_states_that_become_one_object(kind):
    def loop(xs, h):
        old, new = kind([h]), kind([h * 2])
        for x in xs:
            old = new = kind([(new[0] + x * (2 if old is new else 3)).tanh()])
        return old

    fate_when_right(loop, *arguments())


class Squash(D.Transform):
    domain, codomain, bijective = D.constraints.real, D.constraints.interval(-9, 9), True
    gain = 1.0

    def __eq__(self, other):
        return isinstance(other, Squash)

    def _call(self, x):
        return self.gain * x.tanh()

    def _inverse(self, y):
        return (y / self.gain).atanh()

    def log_abs_det_jacobian(self, x, y):
        return math.log(self.gain) + 2 * (math.log(2) - x - F.softplus(-2 * x))


class Squashed(D.TransformedDistribution):
    def __init__(self, loc, scale):
        super().__init__(D.Normal(loc, scale), [Squash(cache_size=1)])


class StraightThrough(D.OneHotCategorical):
    def sample(self, sample_shape=()):
        sample = super().sample(sample_shape)
        sample += super().probs - super().probs.detach()
        return sample


class Shifted(D.Normal):
    shift = 0.5

    def log_prob(self, value):
        return super().log_prob(value - self.shift)


def scored(distribution):
    sample = distribution.rsample() if distribution.has_rsample else distribution.sample()
    return sample + 0.1 * distribution.log_prob(sample).sum()


def test_a_subclass_of_a_transform(monkeypatch):
    assert_follows(
        lambda x, h: scored(Squashed(h + x, h.exp())),
        lambda: monkeypatch.setattr(Squash, "gain", 2.0),
    )


@pytest.mark.parametrize("cache_size", [0, 1])
def test_transforms_from_inside_and_outside_the_step(cache_size):
    outer = D.TanhTransform(cache_size)

    def step(x, h):
        transforms = [outer, D.AffineTransform(x, 2.0, cache_size=cache_size)]
        return scored(D.TransformedDistribution(D.Normal(h, 0.3), transforms))

    assert_follows(step)


def test_the_library_calls_a_method_of_the_users(monkeypatch):
    assert_follows(
        lambda x, h: scored(D.Independent(Shifted(h + x, 1.0), 1).expand([2])),
        lambda: monkeypatch.setattr(Shifted, "shift", -1.0),
    )


def test_effects_of_a_method_that_the_library_calls():
    scores = []

    class Noting(D.Normal):
        def log_prob(self, value):
            scores.append(super().log_prob(value))
            return scores[-1]

    def use(loop):
        scores.clear()
        return gradients(loop), list(scores)

    assert_same_use(loop_of(lambda x, h: scored(D.Independent(Noting(h + x, 1.0), 1))), use)


def test_lazy_properties_and_divergences_of_subclasses():
    def step(x, h):
        posterior, prior = (D.Independent(StraightThrough(logits=v), 1) for v in (h + x, h))
        return posterior.sample() + posterior.entropy() + D.kl_divergence(posterior, prior)

    assert_follows(step)


def test_a_one_hot_sample_whose_classes_differ_from_step_to_step():
    assert_follows(lambda x, h: x + scored(D.OneHotCategoricalStraightThrough(logits=h)))


def test_a_subclass_still_validates_its_arguments():
    xs, h = (each.detach().abs() for each in arguments())
    xs[20] = -1
    with pytest.raises(ValueError, match="parameter scale"):
        loopfuse.compile(loop_of(lambda x, h: Shifted(h, x).log_prob(h)))(xs, h)


def test_numpy_on_constants_and_arrays():
    arrays = [np.random.default_rng(0).random((3, 3))]

    def step(x, h):
        (a,) = arrays
        matrix = torch.from_numpy(a) + torch.tensor(np.linalg.inv(a + 3 * np.eye(len(a))).T)
        small = np.finfo(np.float32).eps * np.float32(2) + np.prod(h.shape[1:]) / a.shape[0]
        row = torch.FloatTensor(np.diag(a).astype(np.float32))
        return h @ matrix + x * np.trace(a) + small + row

    assert_follows(step, lambda: arrays[0].fill(0.5), lambda: arrays.__setitem__(0, np.eye(3)))


def trap_sorts_an_array(xs, h):
    a = np.array([3.0, 1.0, 2.0])
    for x in xs:
        h = (h * torch.tensor(a) + x).tanh()
        a.sort()
    return h


def trap_edits_an_array_through_a_tensor(xs, h):
    a = np.ones(3)
    for x in xs:
        h = (h * np.sum(a) + x).tanh()
        torch.from_numpy(a).mul_(0.9)
    return h, a.tolist()


def trap_reads_an_array_that_a_tensor_edits(xs, h):
    a = np.ones(3)
    shared = torch.from_numpy(a)
    for x in xs:
        h = (h * torch.tensor(a) + x).tanh()
        shared.mul_(0.9)
    return h


def test_a_volatile_variable():
    with pytest.warns(UserWarning, match="volatile was removed"):
        assert_follows(lambda x, h: x + Variable(h, volatile=True) + Variable(x, volatile=False))


class Clamping(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.decay, self.change = nn.Parameter(torch.tensor([2.0, 0.5, -1.0]).double()), change

    def forward(self, xs, h):
        before = self.decay.data.mul_(1.5)  # as an optimiser would
        for x in xs:
            self.change(self.decay)
            h = (h * self.decay + x).tanh()
        return h, self.decay.detach().clone(), before.data_ptr() == self.decay.data_ptr()


@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "data", p.data.clamp(0, 1)),
        lambda p: p.data.clamp_(0, 1),
        lambda p: p.data.copy_(p.data.clamp(0, 1)).abs_(),
    ],
)
def test_a_parameter_that_each_step_clamps(change):
    assert_fuses(Clamping(change), *arguments(), calls=3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_new_data_for_a_state(mode):
    def loop(xs, h):
        olds = []
        for x in xs:
            h = (0.5 * h + x).exp()
            olds.append(h.data)
            h.data = h.data.clamp(max=1)
        return h, olds

    with mode():
        assert_fuses(loop, *arguments())


def trap_decays_a_parameter(xs, h):
    p = nn.Parameter(torch.ones(3).double())
    for x in xs:
        p.data = p.data * 0.9
        h = (h * p + x).tanh()
    return h


def trap_decays_a_parameter_in_place(xs, h):
    p = nn.Parameter(torch.ones(3).double())
    for t, x in enumerate(xs):
        p.data.mul_(1 if t < 2 else 0.9)
        h = (h * p + x).tanh()
    return h


def trap_sets_data_that_autograd_has_saved(xs, h):
    for x in xs:
        a = h + x
        h = a.sin()
        a.data = a.data.clamp(-0.5, 0.5)
    return h


def trap_keeps_the_data_of_each_step(xs, h):
    p, kept = nn.Parameter(torch.ones(3).double()), []
    for x in xs:
        p.data = p.data.clamp(0, 1)
        kept.append(p.data)
        h = (h * p.data.clone() + x).tanh()
    kept[5].zero_()
    return h, kept


def trap_edits_the_new_data(xs, h):
    for x in xs:
        h = h + x
        h.data = new = h.data.clamp(-1, 1)
        new.mul_(0.5)
    return h


@pytest.mark.parametrize("name", [name for name in globals() if name.startswith("trap_")])
def test_it_is_right_and_reported(name):
    assert fate_when_right(globals()[name], *arguments())["warns"]


def test_data_that_changes_only_at_a_late_step():
    def loop(xs, h):
        bound = torch.full((3,), 9.0, dtype=torch.float64)
        for x in xs:
            bound.data = torch.minimum(bound.data, 20 - h.data.sum(0))
            h = h + x.abs() * 0.5
        return h, bound

    fate_when_right(loop, *arguments())


def test_a_step_may_ask_whether_a_method_is_overridden():
    class Base:
        def gain(self):
            return 0.5

    class Derived(Base):
        def gain(self):
            return 0.25

    def run(xs, owner):
        h = xs[0]
        for x in xs:
            method = getattr(owner.gain, "__wrapped__", owner.gain)
            is_own = method.__code__ != Base.gain.__code__ and method.__self__ is owner
            h = (h * method() + x).tanh() * (2 if is_own and np.prod(h.shape) == 3 else 1)
        return h

    compiled, xs = loopfuse.compile(run, strict=True), randn(20, 3)
    for owner in (Base(), Derived(), Base()):
        with fusing(20):
            assert_same(compiled(xs, owner), run(xs, owner))
