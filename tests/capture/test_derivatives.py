"""Derivatives that a step takes itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from oracle import assert_fuses, assert_same, fate_when_right, fusing, randn
from step_cases import BATCH, WIDTH, Around, assert_native, sequence


def hamiltonian(self, h, x):
    (slope,) = torch.autograd.grad(self.energy(h).sum(), h, create_graph=True)
    dq, dp = slope.chunk(2, 1)
    return h + 0.1 * torch.cat([dp, -dq], 1) + 0.1 * x


@pytest.mark.parametrize(
    "inner",
    [nn.Tanh, nn.Softplus, nn.SiLU, nn.GELU, nn.ELU, nn.Sigmoid, nn.Mish, nn.LeakyReLU, nn.ReLU]
    + [lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 8), lambda: nn.Softmax(1)]
    + [lambda: nn.BatchNorm1d(8)],
)
@pytest.mark.one_in(3)
def test_hamiltonian_network(inner):
    energy = nn.Sequential(nn.Linear(WIDTH, 8), inner(), nn.Linear(8, 3), nn.Tanh())
    assert_native(Around(hamiltonian, energy=energy))


def test_backward_of_a_convolution_is_a_host_call():
    energy = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 2), nn.Tanh())
    assert_fuses(Around(hamiltonian, energy=energy), sequence())


def potential(mix, h):
    return F.softplus(mix(h)).square().sum()


def by_grad(self, h, x):
    return x + 0.1 * torch.func.grad(lambda y: potential(self.mix, y))(h)


def by_grad_and_value(self, h, x):
    slope, value = torch.func.grad_and_value(potential, argnums=1)(self.mix, h)
    return x + slope / value


def by_vjp(self, h, x):
    y, pull = torch.func.vjp(lambda y: self.mix(y).tanh(), h)
    return y + pull(x)[0]


def by_jvp(self, h, x):
    y, tangent = torch.func.jvp(lambda y: (self.mix(y) * y).tanh(), (h,), (x,))
    return y + 0.5 * tangent


def by_jacobian(self, h, x):
    jacobians = torch.vmap(torch.func.jacrev(lambda y: self.mix(y).tanh()))(h)
    return (jacobians @ x[..., None])[..., 0].tanh()


def by_functional(self, h, x):
    y, pulled = torch.autograd.functional.vjp(self.mix, h.sin(), x, create_graph=True)
    return (y * pulled).tanh()


def without_graph(self, h, x):
    y = h.detach().requires_grad_()
    return torch.tanh(h + x) - 0.1 * torch.autograd.grad(potential(self.mix, y), y)[0]


def twice(self, h, x):
    (slope,) = torch.autograd.grad(potential(self.mix, h), h, create_graph=True)
    (curve,) = torch.autograd.grad(slope, h, x, create_graph=True)
    return torch.tanh(slope + curve)


def at_the_input(self, h, x):
    return torch.autograd.grad((self.mix(h) * x).sin().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "step",
    [by_grad, by_grad_and_value, by_vjp, by_jvp, by_jacobian, by_functional, without_graph]
    + [twice, at_the_input],
)
def test_forms(step):
    assert_native(Around(step))


def test_function_that_was_transformed_before_the_loop():
    def descend(xs, h, w):
        slope = torch.func.grad(lambda y, x: (y @ w + x).cos().sum())
        for x in xs:
            h = h - 0.1 * slope(h, x)
        return h

    assert_fuses(descend, sequence(), randn(BATCH, WIDTH), randn(WIDTH, WIDTH))


def langevin(mix, x):
    with torch.no_grad():
        for _ in range(12):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                (slope,) = torch.autograd.grad(potential(mix, x), [x])
            x = x - 0.05 * slope + 0.1 * torch.randn_like(x)
    return x


def langevin_in_place(mix, x):
    x = x.clone()
    for _ in range(12):
        x.requires_grad_(True)
        (slope,) = torch.autograd.grad(potential(mix, x), x)
        x = (x - 0.05 * slope + 0.1 * torch.randn_like(x)).detach()
    return x


def langevin_on_a_leaf(mix, x):
    x = x.clone().requires_grad_()
    for _ in range(12):
        (slope,) = torch.autograd.grad(potential(mix, x), x)
        with torch.no_grad():
            x -= 0.05 * slope + 0.1 * torch.randn_like(x)
    return x


@pytest.mark.parametrize("sampler", [langevin, langevin_in_place, langevin_on_a_leaf])
def test_langevin_sampler(sampler):
    mix, start = nn.Linear(WIDTH, WIDTH).double(), randn(BATCH, WIDTH, grad=False)
    torch.manual_seed(0)
    expected = sampler(mix, start)
    torch.manual_seed(0)
    with fusing(10):
        assert_same(loopfuse.compile(sampler, strict=True)(mix, start), expected)


class TestTimeTraining(nn.Module):
    __test__ = False

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)).double()
        self.rate = nn.Parameter(randn(1).abs() / 10)

    def forward(self, xs):
        weights, outputs = dict(self.inner.named_parameters()), []
        for x in xs:
            loss = F.mse_loss(torch.func.functional_call(self.inner, weights, x), x.flip(1))
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {k: w - self.rate * s for (k, w), s in zip(weights.items(), slopes)}
            outputs.append(torch.func.functional_call(self.inner, weights, (x,)))
        return torch.stack(outputs)


def test_test_time_training():
    assert_native(TestTimeTraining())


def at_parameters(self, h, x):
    loss = (self.mix(x) - h.detach()).square().mean()
    weight, bias = torch.autograd.grad(loss, list(self.mix.parameters()), create_graph=True)
    return torch.tanh(h @ weight + bias)


def test_parameters_that_are_reached_by_two_routes():
    assert_native(Around(at_parameters))


def through_earlier_steps(self, h, x):
    h = torch.tanh(self.mix(h) + x)
    return h + 0.1 * torch.autograd.grad(h.sum(), self.mix.bias, create_graph=True)[0]


def through_an_invariant(xs, w):
    scale, h = w.exp(), torch.zeros_like(w)
    for x in xs:
        h = h.tanh() + torch.autograd.grad((x * w * scale).sum(), w, create_graph=True)[0]
    return h


def through_another_carry(xs, w):
    y = w * w
    for x in xs:
        w = w - 0.1 * torch.autograd.grad((x * w * y).sin().sum(), w, create_graph=True)[0]
        y = w * w
    return w


def through_the_sequence(xs, w):
    for t in range(len(xs)):
        w = w + torch.autograd.grad((xs[t] * w).sum() + xs.mean(), xs, retain_graph=True)[0].sum()
    return w


def test_a_derivative_through_earlier_work_stays_in_pytorch():
    refused = {"fuses": False, "warns": True}
    assert fate_when_right(Around(through_earlier_steps), sequence()) == refused
    for loop in (through_an_invariant, through_another_carry, through_the_sequence):
        assert fate_when_right(loop, sequence(), randn(WIDTH)) == refused


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def through_custom_function(self, h, x):
    return x + torch.autograd.grad((Doubled.apply(h) * h).sum(), h, create_graph=True)[0].tanh()


def test_custom_function_under_a_derivative_keeps_its_backward():
    fate = fate_when_right(Around(through_custom_function), sequence())
    assert fate == {"fuses": False, "warns": True}


def test_gradients_turned_on_under_no_grad_reach_the_result():
    def loop(xs, w):
        h = torch.zeros_like(w)
        with torch.no_grad():
            for x in xs:
                with torch.enable_grad():
                    h = torch.tanh(h * w + x[0])
        return h

    assert fate_when_right(loop, sequence(), randn(WIDTH)) == {"fuses": False, "warns": True}


def test_a_hook_on_the_target_reaches_the_derivative():
    def descend(xs, start):
        w = start * 1
        w.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for x in xs:
            w = w - torch.autograd.grad((x * w).tanh().sum(), w, create_graph=True)[0] / 9
        return w

    fate_when_right(descend, sequence(), randn(WIDTH))


def test_each_indexing_of_the_sequence_is_a_tensor_of_its_own():
    def loop(xs, h):
        for t in range(len(xs)):
            x = xs[t]
            h = h.tanh() + torch.autograd.grad((x * xs[t]).sin().sum(), x, create_graph=True)[0]
        return h

    assert_fuses(loop, sequence(), randn(WIDTH))


def test_a_derivative_by_the_time():
    def loop(h):
        for t in range(30):
            time = torch.tensor(0.1 * t, dtype=h.dtype, requires_grad=True)
            h = h.tanh() + torch.autograd.grad(time.sin(), time)[0]
        return h

    assert_fuses(loop, randn(WIDTH))


def learns_online(self, xs):
    for x in xs:
        (gradient,) = torch.autograd.grad(self(x).tanh().square().mean(), self.weight)
        with torch.no_grad():
            self.weight -= 0.1 * gradient
    return self.weight.detach().clone()


def test_a_parameter_that_the_steps_update_in_place():
    assert_fuses(learns_online, nn.Linear(WIDTH, 2).double(), sequence())


def test_a_custom_function_beside_a_derivative_or_a_flag():
    def step(self, h, x):
        start = torch.zeros_like(h)
        start.requires_grad = True
        (slope,) = torch.autograd.grad((start + x).sin().sum(), start, create_graph=True)
        spikes = Doubled.apply(self.mix(h) + slope)
        return spikes * (0.5 if spikes.requires_grad else 2)

    assert_fuses(Around(step), sequence())


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.squeeze(-1),
        lambda y: y.permute(2, 1, 0),
        lambda y: y[:, 1:4],
        lambda y: y[:, 2],
        lambda y: y[1:, ::2].transpose(0, 1),
        lambda y: y.view(BATCH, 2, -1)[:, :, 1:].permute(1, 2, 0),
    ],
)
@pytest.mark.one_in(3)
def test_derivative_through_an_edit_of_a_view(view):
    def step(self, h, x):
        y = self.mix(h)[..., None].clone()
        part = view(y)
        part *= 3
        part += self.mix.bias[0]
        (slope,) = torch.autograd.grad(y.sin().sum(), h, create_graph=True)
        return x + 0.1 * slope

    assert_native(Around(step, mix=nn.Linear(WIDTH, WIDTH)))
