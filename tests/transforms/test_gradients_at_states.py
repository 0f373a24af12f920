"""Hooks, `retain_grad` and `autograd.grad` on states that were made under a transform."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import loopfuse
from oracle import assert_same_use, mostly_large, randn

STEPS = 12


def filtered(xs, w):
    """`trace` does not depend on `w`, so a map over `w` leaves it unmapped."""
    h = trace = torch.zeros_like(xs[0])
    hs, traces, ys = [], [], []
    for x in xs:
        trace = 0.5 * trace + x
        h = torch.tanh(h @ w + trace)
        hs.append(h)
        traces.append(trace)
        ys.append(h.sinc().sum(1))
    return {"hs": hs, "traces": traces, "ys": ys}


def loss_of(out):
    return torch.stack(out["ys"][:9]).sin().sum() + out["hs"][4].square().sum()


def over_inputs(loop):
    return func.vmap(loop, (2, None))(randn(STEPS, 3, 5, 4), randn(4, 4))


def over_weights(loop):
    return func.vmap(loop, (None, 0))(randn(STEPS, 3, 4), randn(5, 4, 4))


def over_both(loop):
    inner = func.vmap(loop, (0, None))
    return func.vmap(inner, (None, 0))(randn(2, STEPS, 3, 4), randn(5, 4, 4))


def with_duals(loop):
    return loop(forward_ad.make_dual(randn(STEPS, 3, 4), randn(STEPS, 3, 4)), randn(4, 4))


def without_tangents(loop):
    return loop(randn(STEPS, 3, 4), randn(4, 4))


def retained(out):
    states = [*out["hs"], *out["traces"], *out["ys"]]
    for state in states:
        state.retain_grad()
    loss_of(out).backward()
    return [state.grad for state in states]


def hooked(out):
    seen = []
    for t, h in enumerate(out["hs"]):
        h.register_hook(lambda gradient, t=t: seen.append((t, gradient.clone())))
    loss_of(out).backward()
    return seen


def asked(out):
    return torch.autograd.grad(loss_of(out), [out["hs"][3], out["hs"][4]])


MAPS = [over_inputs, over_weights, over_both]
CASES = [(call, ask) for call in MAPS for ask in (retained, hooked, asked)]


@pytest.mark.parametrize(
    ("call", "ask"), mostly_large(CASES, [(over_weights, retained), (over_both, asked)])
)
def test_under_vmap(call, ask):
    assert_same_use(filtered, lambda loop: ask(call(loop)))


def test_a_hook_may_change_the_gradient_at_the_last_state_of_each_member():
    def use(loop):
        xs, w = randn(5, STEPS, 3, 4), randn(4, 4)
        out = func.vmap(loop, (0, None))(xs, w)
        out["hs"][-1].register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return torch.autograd.grad(torch.stack(out["ys"]).sum(), [xs, w])

    assert_same_use(filtered, use)


CASES = [
    (call, ask) for call in (with_duals, without_tangents) for ask in (retained, hooked, asked)
]


@pytest.mark.parametrize(("call", "ask"), mostly_large(CASES, [(without_tangents, hooked)]))
def test_in_forward_mode(call, ask):
    def use(loop):
        with forward_ad.dual_level():
            return ask(call(loop))

    assert_same_use(filtered, use)


def test_the_gradient_at_a_state_has_a_tangent():
    def use(loop):
        with forward_ad.dual_level():
            return [[*forward_ad.unpack_dual(gradient)] for gradient in asked(with_duals(loop))]

    assert_same_use(filtered, use)


def retain_and_go_back(loss, state):
    state.retain_grad()
    loss.backward()


@pytest.mark.parametrize("ask", [torch.autograd.grad, retain_and_go_back])
def test_the_gradient_of_a_tangent_is_refused_and_not_given_in_part(ask):
    with forward_ad.dual_level():
        hs = with_duals(loopfuse.compile(filtered, strict=True))["hs"]
        loss = hs[4].sum() + forward_ad.unpack_dual(hs[-1]).tangent.sum()
        with pytest.raises(RuntimeError, match="cannot give a second derivative at the states"):
            ask(loss, hs[4])


@pytest.mark.parametrize(
    "ask",
    [torch.autograd.grad, lambda _, state: state.register_hook(print)],
)
def test_inside_a_derivative_of_torch_func_it_is_refused(ask):
    def loss(w, xs):
        out = loopfuse.compile(filtered, strict=True)(xs, w)
        total = loss_of(out)
        ask(total, out["hs"][4])
        return total

    with pytest.raises(RuntimeError, match="gradient at a state"):
        func.grad(loss)(randn(4, 4), randn(STEPS, 3, 4))


@pytest.mark.parametrize("ask", [torch.autograd.grad, retain_and_go_back])
def test_the_gradient_at_a_tangent_is_refused(ask):
    with forward_ad.dual_level():
        hs = with_duals(loopfuse.compile(filtered, strict=True))["hs"]
        middle, last = (forward_ad.unpack_dual(hs[t]).tangent for t in (4, -1))
        with pytest.raises(RuntimeError, match="or at its tangent"):
            ask(middle.sum() + last.sum(), middle)


@pytest.mark.large
def test_under_vmap_in_forward_mode():
    def use(loop):
        with forward_ad.dual_level():
            xs = forward_ad.make_dual(randn(5, STEPS, 3, 4), randn(5, STEPS, 3, 4, grad=False))
            out = func.vmap(loop, (0, None))(xs, randn(4, 4))
            return [[*forward_ad.unpack_dual(gradient)] for gradient in asked(out)]

    assert_same_use(filtered, use)
