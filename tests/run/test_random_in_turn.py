"""Draws whose use of the generator depends on tensors stay in eager's stream too."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch.utils.checkpoint import checkpoint

import loopfuse
from oracle import assert_same, assert_same_use, fallbacks, fusing, randn

STEPS = 40


def positive(h):
    return (2 * h).exp()


DRAWS = {
    "poisson": lambda h, t: torch.poisson(10 * positive(h)) / 10,
    "gamma": lambda h, t: torch._standard_gamma(positive(h)),
    "gamma objects": lambda h, t: (
        D.Gamma(positive(h), 2.0).rsample() + D.Chi2(positive(h[0])).sample()
    ),
    "student": lambda h, t: D.StudentT(4 + positive(h), h, 0.5).rsample(),
    "beta": lambda h, t: D.Beta(positive(h), 1 + h * h).rsample() + D.Beta(2.0, 3.0).sample(),
    "dirichlet": lambda h, t: D.Dirichlet(positive(h)).rsample((2,)).sum(0),
    "counts": lambda h, t: (
        D.Poisson(positive(h)).sample()
        + D.Binomial(20, logits=h).sample()
        + D.NegativeBinomial(3, logits=h).sample()
    ),
    "resampling": lambda h, t: (
        h.gather(1, torch.multinomial(positive(h), 5, replacement=True))
        + h.gather(1, D.Categorical(logits=h).sample((5,)).T)
        + h[torch.multinomial(positive(h[:, 0]), 3)]
    ),
    "among others": lambda h, t: (
        torch.randn_like(h)
        + torch._standard_gamma(positive(F.dropout(h, 0.3)))
        + torch.bernoulli(h.sigmoid().detach())
        + torch.poisson(positive(h))
        + torch.randint(3, (1,))
    ),
    "transposed": lambda h, t: (torch.poisson(positive(h.T)) + torch.randn_like(h.T)).T,
    "equal arguments": lambda h, t: (
        (rate := positive(h), torch.poisson(rate))[1] - torch.poisson(rate)
    ),
    "fixed arguments": lambda h, t: torch.poisson(torch.full((5,), 3.0)),
    "unused": lambda h, t: (torch.poisson(positive(h)), torch.randn(3), h)[2],
    "edited": lambda h, t: torch._standard_gamma(positive(h).detach()).mul_(h).add_(1),
    "at some steps": lambda h, t: (
        torch._standard_gamma(positive(h)) if t % 3 else torch.rand_like(h)
    ),
    "by the state": lambda h, t: torch.randn_like(h) if h.sum() > 0 else -h,
}


def noisy(draw):
    def loop(xs, h):
        states = []
        for t, x in enumerate(xs):
            h = torch.tanh(0.5 * h + x + 0.1 * draw(h, t))
            states.append(h)
        return states

    return loop


def gradients(loop):
    xs, h = randn(STEPS, 3, 5), randn(3, 5)
    states = loop(xs, h)
    between = torch.rand(2)
    return states, between, torch.autograd.grad(sum(states).sum(), (xs, h)), torch.rand(2)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws(draw):
    with fusing(STEPS - 8):
        assert_same_use(noisy(draw), gradients)


def test_checkpoints_do_not_draw_again():
    assert_same_use(noisy(DRAWS["among others"]), gradients, memory="low")


def test_gradients_at_states_do_not_draw_again():
    def use(loop):
        states = loop(randn(STEPS, 3, 5), randn(3, 5))
        return torch.autograd.grad(states[-1].sum(), states[-5]), torch.rand(2)

    assert_same_use(noisy(DRAWS["among others"]), use)


def test_a_second_derivative_does_not_draw_again():
    def use(loop):
        xs, h = randn(12, 3, 5), randn(3, 5)
        (slope,) = torch.autograd.grad(sum(loop(xs, h)).sum(), xs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), h), torch.rand(2)

    draw = lambda h, t: h * torch.poisson(positive(h)) + torch.randn_like(h)  # noqa: E731
    with pytest.warns(loopfuse.FallbackWarning, match="this derivative runs in PyTorch"):
        assert_same_use(noisy(draw), use)


def test_a_second_derivative_of_a_gamma_sample_raises_as_in_eager():
    xs, h = randn(12, 3, 5), randn(3, 5)
    states = loopfuse.compile(noisy(DRAWS["gamma"]), strict=True)(xs, h)
    with pytest.warns(loopfuse.FallbackWarning, match="this derivative runs in PyTorch"):
        (slope,) = torch.autograd.grad(sum(states).sum(), xs, create_graph=True)
    with pytest.raises(RuntimeError, match="_standard_gamma_grad"):
        slope.sum().backward()


def test_two_launches_before_one_backward():
    def use(loop):
        xs, h = randn(STEPS, 3, 5), randn(3, 5)
        loss = loop(xs, h)[-1].sum() + loop(xs, h)[-1].square().sum()
        return [torch.autograd.grad(loss, xs, retain_graph=True) for _ in range(2)]

    assert_same_use(noisy(DRAWS["gamma"]), use, memory="low")


def test_under_a_transform_and_a_checkpoint():
    def use(loop):
        xs, h = randn(12, 3, 5), randn(3, 5)
        by_transform = torch.func.grad(lambda xs: loop(xs, h.detach())[-1].sum())(xs.detach())
        last = checkpoint(lambda xs: loop(xs, h)[-1], xs, use_reentrant=False)
        return by_transform, torch.autograd.grad(last.sum(), xs), torch.rand(2)

    with pytest.warns(loopfuse.FallbackWarning, match="this derivative runs in PyTorch"):
        assert_same_use(noisy(DRAWS["gamma"]), use)


@pytest.mark.parametrize("budget", [20, 130, 10_000])
def test_steps_past_an_exit_draw_nothing(budget):
    def loop(xs, h):
        left = torch.tensor(float(budget))
        for x in xs:
            h = torch.tanh(0.5 * h + x + torch.randn_like(h))
            left = left - torch.poisson(left.clamp(max=2) + h[0, 0].abs())  # raises once negative
            if left <= 0:
                break
        return h, left

    assert_same_use(loop, lambda loop: (loop(randn(90, 3, 5), randn(3, 5)), torch.rand(2)))


def test_a_bad_rate_raises_with_the_generator_where_eager_leaves_it():
    def outcome(loop):
        torch.manual_seed(0)
        xs = randn(STEPS, 3, 5, grad=False)
        xs[25] = torch.nan
        with pytest.raises(RuntimeError, match="Poisson"):
            loop(xs, xs[0])
        return torch.rand(2)

    loop = noisy(DRAWS["poisson"])
    assert_same(outcome(loopfuse.compile(loop, strict=True)), outcome(loop))


def test_a_generator_of_the_users():
    generator = torch.Generator()

    def use(loop):
        generator.manual_seed(3)
        return gradients(loop), torch.rand(1, generator=generator)

    draw = lambda h, t: torch.poisson(positive(h), generator) + torch.rand(5)  # noqa: E731
    assert_same_use(noisy(draw), use)


def test_beside_attention_over_earlier_states():
    def loop(xs, h):
        states = [h]
        for x in xs:
            past = torch.stack(states)
            h = ((past * x).softmax(0) * past).sum(0) + 0.1 * torch._standard_gamma(positive(h))
            states.append(h := h.tanh())
        return states

    assert_same_use(loop, gradients)


def test_a_derivative_inside_the_step_goes_through_a_gamma_sample():
    def draw(h, t):
        h = h.detach().requires_grad_()
        return torch.autograd.grad(torch._standard_gamma(positive(h)).sum(), h)[0]

    assert_same_use(noisy(draw), gradients)


def test_the_tools_draw_as_eager_does():
    loop, args = noisy(DRAWS["among others"]), (randn(STEPS, 3, 5), randn(3, 5))
    state = torch.get_rng_state()
    verification = loopfuse.verify(loopfuse.compile(loop, strict=True), *args)
    assert verification.ok
    assert verification.loops[0].fused
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_that_shrinks_is_right_and_reported():
    def loop(xs, h):
        for t, x in enumerate(xs):
            alive = len(h) - t // 2
            h = torch.cat([(h[:alive] + torch.poisson(x[:alive].abs())).tanh(), h[alive:]])
        return h, torch.rand(2)

    args = randn(STEPS, 30, 2), randn(30, 2)
    torch.manual_seed(0)
    expected = loop(*args)
    torch.manual_seed(0)
    with fallbacks() as messages:
        assert_same(loopfuse.compile(loop)(*args), expected)
    assert "draw them before the loop" in messages[0]
