"""A seed gives eager's random numbers, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import loopfuse
from oracle import assert_same, assert_same_use, outcome, randn


def chances(h):
    return h.detach().sigmoid()


DRAWS = {
    "factories": lambda h, t: (
        torch.rand(h.shape) + torch.randn(h.size(1)) + torch.randint(2, 9, (1,)) + torch.randn(())
    ),
    "likes": lambda h, t: torch.rand_like(h) + torch.randn_like(h) + torch.randint_like(h, 5),
    "fills": lambda h, t: (
        torch.empty_like(h).uniform_(-1, 2)
        + h.new_empty(h.shape).normal_(1, 2)
        + torch.empty_like(h).exponential_(2)
        + torch.empty_like(h).log_normal_()
        + torch.empty_like(h).geometric_(0.3)
        + torch.empty_like(h).cauchy_().tanh()
    ),
    "dropouts": lambda h, t: (
        F.dropout(h, 0.3) + F.alpha_dropout(h, 0.2, True) + F.dropout1d(h[None], 0.5)[0]
    ),
    "bernoullis": lambda h, t: (
        torch.bernoulli(chances(h))
        + torch.bernoulli(h.detach(), 0.3)
        + torch.empty_like(h).bernoulli_(chances(h)[0].float())
    ),
    "normals": lambda h, t: (
        torch.normal(h, 0.5)
        + torch.normal(1.0, chances(h))
        + torch.normal(h[:1], chances(h))
        + torch.normal(1.0, 2.0, h.shape)
    ),
    "choices": lambda h, t: (
        torch.multinomial(chances(h), 1)
        + F.gumbel_softmax(h)
        + distributions.Categorical(logits=h).sample()[:, None]
    ),
    "transposed": lambda h, t: (
        (torch.randn_like(h.T) + F.dropout(h.T, 0.5) + torch.bernoulli(chances(h.T))).T
        + torch.multinomial(chances(h.T), 1).T
    ),
    "into a slice": lambda h, t: h.new_zeros(len(h), 2 * h.size(1))[:, ::2].normal_(),
    "at some steps": lambda h, t: torch.randn_like(h) if t % 3 else torch.rand_like(h),
    "one kind": lambda h, t: torch.randn_like(h) + torch.randn_like(h[0]),
    "unused": lambda h, t: (torch.randn(3), h)[1],
}


def noisy(draw):
    def loop(xs, h):
        for t, x in enumerate(xs):
            h = torch.tanh(0.5 * h + x + 0.1 * draw(h, t))
        return h

    return loop


@pytest.mark.parametrize(
    "shape", [(3, 5), (5, 9), (2, 16)]
)  # PyTorch draws otherwise from 16 numbers on
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws(draw, shape):
    def use(loop):
        xs = randn(12, *shape)
        h = loop(xs, randn(*shape))
        return h, torch.autograd.grad(h.sum(), xs), torch.randn(3)

    assert_same_use(noisy(draw), use)


def test_a_state_whose_layout_changes():
    def use(loop):
        return [loop(randn(12, 5, 9), h) for h in (randn(5, 9), randn(9, 5).T)], torch.rand(1)

    assert_same_use(noisy(DRAWS["likes"]), use)


def test_only_the_first_state_has_another_layout():
    def loop(xs, h):
        for x in xs:
            h = torch.tanh(x + F.dropout(h, 0.25))
        return h

    assert_same_use(loop, lambda loop: outcome(loop, [randn(12, 5, 9), randn(9, 5).T]))


def test_a_generator_of_the_users():
    generator = torch.Generator()

    def use(loop):
        generator.manual_seed(3)
        return loop(randn(12, 3, 5), randn(3, 5)), torch.rand(1, generator=generator), torch.rand(1)

    assert_same_use(noisy(lambda h, t: torch.randn(5, generator=generator) + torch.rand(5)), use)


def test_dropout_between_the_layers_of_a_built_in_lstm():
    layer = nn.LSTM(5, 5, 2, dropout=0.5, dtype=torch.float64)
    loop = noisy(lambda h, t: layer(torch.stack([h, -h]))[0][-1])
    assert_same_use(loop, lambda loop: loop(randn(12, 3, 5), randn(3, 5)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout(reentrant):
    def use(loop):
        xs = randn(12, 3, 5)
        checkpoint(loop, xs, randn(3, 5), use_reentrant=reentrant).sum().backward()
        return xs.grad

    assert_same_use(noisy(DRAWS["dropouts"]), use)


def test_a_launch_that_fails_takes_its_draws_back(lose_the_compiler):
    loop = noisy(lambda h, t: torch.randn_like(h).cos().cos())
    args = randn(40, 3, 7), randn(3, 7)
    torch.manual_seed(0)
    expected = loop(*args), torch.rand(1)
    lose_the_compiler()
    torch.manual_seed(0)
    with pytest.warns(loopfuse.FallbackWarning):
        assert_same((loopfuse.compile(loop)(*args), torch.rand(1)), expected)


def test_native_dropout_takes_no_more_numbers_than_eager():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(x + torch.native_dropout(h, 0.3, True)[0])
        return h

    assert_same_use(loop, lambda model: (model(randn(30, 3, 4)), torch.rand(3)))


def test_a_permutation_at_each_step_is_eagers():
    def run(xs):
        h = xs[0]
        for x in xs:
            h = (h[torch.randperm(len(h))] + x + torch.randn_like(h)).tanh()
        return h

    xs = randn(20, 5, 3)
    assert_same_use(run, lambda f: (outcome(f, (xs,)), torch.rand(1)))


def test_dropout_of_a_transposed_state_under_torch_func():
    def loop(h):
        for _ in range(40):
            h = 0.4 * h + 0.3 * F.dropout(h, 0.25).tanh()
        return h

    def use(loop):
        torch.manual_seed(0)
        return torch.func.vjp(loop, randn(4, 9, grad=False).T)[0]

    with pytest.warns(loopfuse.FallbackWarning, match="dropout of a transposed tensor"):
        assert_same(use(loopfuse.compile(loop)), use(loop))


def test_steps_after_a_launch_draw_for_eagers_layout():
    def loop(xs, h, c):
        for x in xs:
            dropped = F.dropout(c, 0.25).tanh()
            h, c, last = 0.5 * h + x, 0.4 * c + 0.3 * dropped + 0.1 * h.T.contiguous().T, c
        return h, F.dropout(c, 0.5), last

    assert_same_use(loop, lambda loop: outcome(loop, [randn(20, 5, 3), randn(5, 3), randn(3, 5).T]))
