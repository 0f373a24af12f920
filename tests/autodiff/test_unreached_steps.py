"""NaN at steps and in branches that eager's backward never visits."""

import math

import pytest
import torch
from torch import nn

import loopfuse
from oracle import assert_same, assert_same_use, fusing, randn

STEPS = 20


def spoiled(steps):
    xs = randn(STEPS, 3, 4, grad=False)
    xs[steps] = math.nan
    return xs.requires_grad_()


def states(xs, w):
    h, hs = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(x @ w + h @ w.T + w[0])
        hs.append(h)
    return hs


def padding(xs, w):
    return states(xs, w)[11]


def padding_under_two_layers(xs, w):
    return torch.stack(states(states(xs, w), w)[:12])


def padding_in_a_list_that_pytorch_made(xs, w):
    return states(list(map(w[1].mul, xs)), w)[11]


def padding_ahead_and_behind_of_the_kernel(xs, w):
    h, ys = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(torch.lgamma(2 + (x @ w).sin()) + h @ w)
        ys.append(torch.digamma(3 + h * w[0].tanh()))
    return ys[11]


def padding_with_a_stack_that_is_not_used(xs, w):
    hs = []
    h = xs[0]
    for x in xs:
        h = torch.tanh(x + h @ w)
        hs.append(h)
    return (torch.stack(hs), hs)[1][11]


def burn_in(xs, w):
    h, losses = w[:3], []
    for x in xs:
        h = torch.tanh(h @ w)
        losses.append((h @ w - x).pow(2).sqrt())
    return torch.stack(losses[5:])


def loss_at_every_fourth_step(xs, w):
    h, losses, total, out = w[:3], [], w.new_zeros(()), w.new_zeros(5, 3, 4)
    for t, x in enumerate(xs):
        h = torch.tanh(h @ w)
        if t % 4 == 3:
            losses.append((h @ w * x).sin())
            total = total + (h * x).pow(2).mean()
            out[t // 4] = (h * x).cos()
    return torch.stack(losses) + total + out


def missing_observations(xs, w):
    h = w[:3]
    for t in range(len(xs)):
        h = 0.9 * torch.tanh(h)
        if t % 4 == 3:
            h = h + (xs[t] @ w + w[0].exp()) * h
            if t % 8 == 3:
                h = h * xs[t].cos()
    return h


def missing_observations_ahead_of_the_kernel(xs, w):
    h = w[:3]
    for t in range(len(xs)):
        h = torch.tanh(h + torch.lgamma(2 + (xs[t] @ w).sin()) if t % 4 == 3 else h @ w)
    return h


def update_after_the_last_output(xs, w):
    h, ys = w[:3], []
    for x in xs:
        ys.append(h.sin())
        h = torch.tanh(x @ w + h @ w)
    return torch.stack(ys)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def padding_through_a_custom_function(xs, w):
    h, hs = w[:3], []
    for x in xs:
        h = torch.tanh(Square.apply(x + h @ w))
        hs.append(h)
    return hs[11]


def padding_in_a_convolution(xs, w):
    h, hs = w[:3, None], []
    for x in xs:
        h = torch.conv1d(h + x[:, None], w.repeat(4, 1)[:, None, :3], padding=1).tanh()[:, :1]
        hs.append(h)
    return hs[11]


PADDED, RARE = slice(12, None), [t for t in range(STEPS) if t % 4 != 3]
CASES = [
    *((loop, PADDED) for name, loop in list(globals().items()) if name.startswith("padding")),
    (burn_in, slice(5)),
    (loss_at_every_fourth_step, RARE),
    (missing_observations, RARE),
    (missing_observations_ahead_of_the_kernel, RARE),
    (update_after_the_last_output, [-1]),
]


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize(("loop", "steps"), CASES, ids=[loop.__name__ for loop, _ in CASES])
def test_gradients_are_eagers_finite_ones(loop, steps, memory):
    def use(loop):
        xs, w = spoiled(steps), (randn(4, 4, grad=False) / 2).requires_grad_()
        gradients = torch.autograd.grad(loop(xs, w).sin().sum(), (xs, w))
        assert all(gradient.isfinite().all() for gradient in gradients)
        return gradients

    assert_same_use(loop, use, memory=memory)


@pytest.mark.parametrize(("loop", "steps"), [(padding, PADDED), (missing_observations, RARE)])
def test_other_ways_to_differentiate(loop, steps):
    def use(loop):
        xs, w = spoiled(steps).detach(), randn(4, 4)
        (slope,) = torch.autograd.grad(loop(xs, w).sum(), w, create_graph=True)
        by_func = torch.func.grad(lambda w: loop(xs, w).sum())(w.detach())
        results = torch.autograd.grad(slope.pow(2).sum(), w)[0], by_func
        assert all(result.isfinite().all() for result in results)
        return results

    assert_same_use(loop, use)


def test_nan_that_eager_has_is_not_hidden():
    def use(loop):
        xs, w = spoiled(PADDED), randn(4, 4)
        (gradient,) = torch.autograd.grad(torch.stack(loop(xs, w))[11].sum(), w)
        assert gradient.isnan().all()
        return gradient

    assert_same_use(states, use)


def test_a_branch_that_is_never_taken_leaves_its_weight_without_a_gradient():
    def observe(xs, is_seen, gain, w):
        h = xs[0]
        for t, x in enumerate(xs):
            h = torch.tanh(h @ w)
            if is_seen[t]:
                h = h + gain.sqrt() * x
        return h

    def use(loop):
        results = []
        for is_seen in ([True, False] * 10, [False] * 20):
            gain, w = torch.ones(4, dtype=torch.float64, requires_grad=True), randn(4, 4)
            loop(randn(STEPS, 3, 4), is_seen, gain, w).sum().backward()
            results.append((gain.grad, w.grad))
        assert results[1][0] is None
        return results

    assert_same_use(observe, use)


@pytest.mark.parametrize("method", ["dopri5", "bosh3", "tsit5"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_solve_from_a_singular_point(method, per_sample):
    def level(drain):
        with fusing():
            return loopfuse.odeint(
                lambda t, y: 1 - drain * y.sqrt(),
                torch.zeros(2, 1, dtype=torch.float64),
                torch.tensor([0.0, 2], dtype=torch.float64),
                method=method,
                options={"per_sample": per_sample},
            )[-1, 0, 0]

    drain = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(level(drain), drain)[0].item() == pytest.approx(-1.0588, abs=1e-3)


def test_a_gradient_that_counts_rows_counts_those_of_one_step():
    table = nn.Embedding(5, 4, scale_grad_by_freq=True, dtype=torch.float64)

    def read(tokens):
        h = torch.zeros(2, 4, dtype=torch.float64)
        for token in tokens:
            h = torch.tanh(0.9 * h + table(token))
        return h

    tokens = torch.randint(5, (30, 2))
    with fusing(30):
        actual = torch.autograd.grad(loopfuse.compile(read)(tokens).sum(), table.weight)
    assert_same(actual, torch.autograd.grad(read(tokens).sum(), table.weight))


def twice(function, w):
    (first,) = torch.autograd.grad(function(w).sum(), w, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), w)


DERIVATIVES = {
    "jacrev": lambda function, w: torch.func.jacrev(function)(w),
    "vectorized": lambda function, w: torch.autograd.functional.jacobian(
        function, w, vectorize=True
    ),
    "func.grad": lambda function, w: torch.func.grad(lambda w: function(w).sum())(w),
    "create_graph": twice,
}


@pytest.mark.parametrize("model", [padding, padding_ahead_and_behind_of_the_kernel])
@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.one_in(3)
def test_padding_under_other_derivatives(model, name):
    def use(model):
        xs = spoiled(slice(12, None)).detach()
        found = DERIVATIVES[name](lambda w: model(xs, w), randn(4, 4))
        assert found[0].isfinite().all()
        return found

    assert_same_use(model, use)


def test_a_maximum_after_a_branch_with_a_product():
    """Backward makes that product again, and may round it otherwise."""

    def loop(xs, source, w):
        h, kept = source.mean(1), []
        for x in xs:
            h = (h @ w + x).tanh()
            if (x + h).sum() > 0:
                h = (h @ w + h @ w).tanh()
            kept.append((h @ w + (source * h[:, None]).amax(1)).tanh())
        return torch.stack(kept)

    def use(loop):
        args = randn(40, 4, 4) / 2, randn(4, 12, 4) / 2, randn(4, 4) / 2
        return torch.autograd.grad(loop(*args).sum(), args)

    assert_same_use(loop, use)
