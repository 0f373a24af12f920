"""Corners of Python and of autograd in which a fused loop must still equal eager."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from oracle import assert_fuses, fate_when_right, randn


def right(f, fuses=True):
    torch.manual_seed(0)
    assert fate_when_right(f, randn(72, 3, 4)) == {"fuses": fuses, "warns": not fuses}


def fuses(f):
    assert_fuses(f, randn(12, 3, 4))


def rnn(x):
    h, o = x[0], []
    for xt in x:
        h = torch.tanh(h * 0.5 + xt)
        o.append(h)
    return torch.stack(o, 1), h


def test_gradient_of_final_state_includes_its_use_in_the_stack():
    def f(x):
        y, h = rnn(x)
        return torch.autograd.grad(y.sum() + h.sum(), h, retain_graph=True)

    right(f)


def test_hook_on_final_state():
    def f(x):
        y, h = rnn(x)
        h.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return y

    right(f)


def test_variable_assigned_in_with_block_is_not_dead():
    def f(x):
        h, g, d = x[0], None, {}
        for xt in x:
            g = h * 0.5
            h = g + xt
        with contextlib.suppress(KeyError):
            g = d["k"]
        return h, g

    right(f)


def test_finally_runs_when_an_exception_passes_through():
    def f(x):
        h, d = x[0], {}
        for xt in x:
            try:
                try:
                    h = h + d["k"]
                finally:
                    h = h * 0.5
            except KeyError:
                h = h + xt
        return h

    right(f)


def test_overridden_function_apply():
    class Half(torch.autograd.Function):
        @classmethod
        def apply(cls, x):
            return super().apply(x * 0.5)

        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g

    def f(x):
        h = x[0]
        for xt in x:
            h = Half.apply(h) + xt
        return h

    right(f)


def test_hasattr_on_ctx():
    class Half(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 0.5

        @staticmethod
        def backward(ctx, g):
            return g * 0.9 if hasattr(ctx, "boost") else g * 0.5

    def f(x):
        h = x[0]
        for xt in x:
            h = Half.apply(h) + xt
        return h

    right(f)


@pytest.mark.parametrize("change", ["staticmethod", "property", "new_class_attribute"])
def test_class_changed_after_warm_up(change):
    class M(nn.Module):
        act = staticmethod(torch.tanh)
        leak = property(lambda self: 0.5)

        def forward(self, x):
            h = x[0]
            for xt in x:
                h = self.act(h) * self.leak * getattr(self, "gain", 1.0) + xt
            return h

    m, x = M(), randn(12, 3, 4)
    c = loopfuse.compile(m, strict=True)
    c(x)
    if change == "staticmethod":
        M.act = staticmethod(torch.sin)
    elif change == "property":
        M.leak = property(lambda self: 0.1)
    else:
        M.gain = 0.1
    torch.testing.assert_close(c(x), m(x))


def test_number_changes_type_between_steps():
    def f(x):
        h, a = x[0], 0
        for t in range(len(x)):
            h = h * 0.5 + (x[t] if isinstance(a, int) else 0)
            a = 1 if t % 3 == 0 else 1.5
        return h

    right(f, fuses=False)


def test_number_need_not_fit_a_narrow_integer_tensor():
    def f(x):
        h, k = x[0], torch.tensor([1, 100, 200, 250], dtype=torch.uint8)
        for t in range(len(x)):
            h = h * 0.5 + (k / (t * 50 + 1)).double()
        return h

    right(f)


def test_edit_through_reshape_follows_strides():
    def f(y):
        h = y[0]
        for t in range(len(y)):
            a = y[t] * 2
            a.reshape(-1).mul_(0.5)
            h = h * 0.5 + a
        return h

    c, y = loopfuse.compile(f, strict=True), randn(12, 4, 4)
    c(y)
    torch.testing.assert_close(c(y.mT), f(y.mT))


def test_inplace_through_contiguous_when_state_changes_layout():
    def f(x):
        h = x[0].clone()
        for xt in x:
            g = h.contiguous()
            g += 1
            h = (h * 0.5 + xt).t().contiguous().t()
        h.contiguous().add_(1)  # a copy, unless the state has lost its layout
        return h

    right(f)


def test_stacked_result_is_no_view():
    def f(x):
        return rnn(x)[0].detach_()

    right(f)


def test_cosine_similarity_fuses():
    def f(x):
        h = x[0]
        for xt in x:
            h = h * F.cosine_similarity(h, xt, dim=-1)[:, None] + xt
        return h

    fuses(f)


def test_prepending_by_list_addition_fuses():
    def f(x):
        h, o = x[0], []
        for xt in reversed(x):
            h = h * 0.5 + xt
            o = [h] + o
        return torch.stack(o)

    fuses(f)


def test_ping_pong_buffers_are_left_with_eagers_contents():
    def f(x, a, b):
        for xt in x:
            b[:] = a * 0.5 + xt
            a, b = b, a
        return a

    x = randn(30, 3, 4, grad=False)
    fused, eager = ([x[0].clone(), x[1].clone()] for _ in range(2))
    with pytest.warns(loopfuse.FallbackWarning, match="change places"):
        loopfuse.compile(f)(x, *fused), f(x, *eager)
    torch.testing.assert_close(fused, eager)


def test_edit_under_no_grad_keeps_the_old_derivative():
    def f(x):
        h = x[0]
        for xt in x:
            h = h * 0.9 + xt
            with torch.no_grad():
                h.clamp_(-1, 1)
        return h

    fuses(f)


def test_greedy_choice_by_topk():
    def f(x):
        h = x[0]
        for xt in x:
            best, where = (h + xt).topk(1)
            h = h * 0.5 + best * where
        return h

    fuses(f)
