"""Tensors that are one in eager stay one, and inputs may change once eager is done with them."""

import numpy as np
import pytest
import torch

import loopfuse
from loop_cases import cases
from oracle import assert_same_use, randn

STEPS = 14


def shares_two_lists(xs, h):
    first, second = [], []
    for x in xs:
        h = 0.5 * h + x
        first.append(h)
        second.append((h, 1))
    return first, [pair[0] for pair in second], [h]


def shares_the_state_before_and_after(xs, h):
    before, after, previous = [], [], h
    for x in xs:
        before.append(h)
        previous, h = h, 0.5 * h + x + 0.1 * previous
        after.append(h)
    return before, after, [previous, h]


def shares_views_of_the_state(xs, h):
    rows, corners, detached = [], [], []
    for x in xs:
        h = 0.5 * h + x
        rows.append(h[0])
        corners.append(h.t()[:2].unsqueeze(0))
        detached.append(h.detach())
    return rows, corners, detached, [h]


def shares_a_state_that_views_an_output(xs, h):
    wholes = []
    for x in xs:
        whole = torch.cat([0.5 * h + x, x], 1)
        h = whole[:, :4]
        wholes.append(whole)
    return wholes, [h]


def shares_the_inputs(xs, h):
    items, columns, first, same, older, old = [], [], h, [], h, h
    for x in xs:
        h = 0.5 * h + x + 0.1 * older
        older, old = old, x
        items.append(x)
        columns.append(x[:, 0])
        same.append(first)
    return items, columns, same, [older, old, h]


def shares_a_list_of_inputs(xs, h):
    inputs, kept = [x.clone() for x in xs.unbind()[:]], []
    for x in inputs:
        h = 0.5 * h + x
        kept.append(x)
    return inputs, kept, [h]


def shares_a_state_that_some_steps_leave_alone(xs, h):
    states, rare = [], []
    for t, x in enumerate(xs):
        if t % 3 == 1:
            h = 0.5 * h + x
            rare.append(h)
        states.append(h)
    return states, rare, [h]


def shares_the_slots_of_a_buffer(xs, h):
    out, slots = torch.zeros_like(xs), []
    for t, x in enumerate(xs):
        h = 0.5 * h + x
        out[t] = h
        slots.append(out[t])
    return [out], slots


def shares_states_that_swap(xs, h):
    a, b, total = h, h * 2, h
    first = [a, b]
    for x in xs:
        total = total + a * x
        a, b = b, a
    return first, [a, b, total]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loop", cases(globals(), "shares_"))
def test_an_edit_of_any_result_shows_where_it_does_in_eager(loop, mode):
    def use(loop):
        with mode():
            xs, h = randn(STEPS, 3, 4, grad=False), randn(3, 4, grad=False)
            tensors = [xs, h, *(tensor for group in loop(xs, h) for tensor in group)]
            for number, tensor in enumerate(tensors):
                tensor.add_(number**0.5)
            return tensors

    assert_same_use(loop, use)


@pytest.mark.parametrize("loop", cases(globals(), "shares_"))
def test_gradients_through_shared_results(loop):
    def use(loop):
        xs, h = randn(STEPS, 3, 4), randn(3, 4)
        tensors = [tensor for group in loop(xs, h) for tensor in group]
        loss = sum((tensor * number).sin().sum() for number, tensor in enumerate(tensors))
        return torch.autograd.grad(loss, (xs, h)), [tensor.requires_grad for tensor in tensors]

    assert_same_use(loop, use)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edited", range(4))
def test_an_edit_before_the_stack(edited, mode):
    def loop(xs, h):
        first, before, after, items, views = h, [], [], [], []
        for x in xs:
            before.append(h)
            h = 0.5 * h + x
            after.append(h)
            items.append(x)
            views.append(h[:2])
        (first if edited == 0 else h if edited == 1 else xs if edited == 2 else after[5]).mul_(3)
        return torch.stack(before), torch.stack(after), torch.stack(items), torch.cat(views)

    def use(loop):
        with mode():
            return loop(randn(STEPS, 3, 4, grad=False), randn(3, 4, grad=False))

    assert_same_use(loop, use)


def adds(x, h, w):
    return torch.sin(h * w[0] + x)


def joins(x, h, w):
    return torch.tanh(torch.cat([x, h], 1) @ w.repeat(2, 1))


def copies(x, h, w):
    return torch.tanh(x.clone() @ w + h)


REFILLS = {
    "numpy": lambda buffer, new: np.copyto(buffer.numpy(), new.numpy()),
    "data": lambda buffer, new: buffer.data.copy_(new),
    "in place": lambda buffer, new: buffer.copy_(new),
}


@pytest.mark.parametrize("refill", REFILLS.values(), ids=REFILLS)
@pytest.mark.parametrize("cell", [adds, joins, copies])
def test_an_input_is_refilled_before_backward(cell, refill):
    def loop(xs, offset, w):
        h = offset
        for t in range(len(xs)):
            h = cell(xs[t], h + offset, w)
        return h

    def use(loop):
        xs, offset = randn(STEPS, 3, 16, grad=False), randn(3, 16, grad=False)
        w, loss = randn(16, 16), 0
        for _ in range(2):
            for buffer in (xs, offset):
                refill(buffer, torch.randn_like(buffer))
            loss = loss + loop(xs, offset, w / 4).sum()
        return torch.autograd.grad(loss, w)

    assert_same_use(loop, use)


class Scaled(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.gain


def test_a_value_that_a_custom_backward_reads_must_not_change_before_it(monkeypatch):
    @loopfuse.compile(strict=True)
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = Scaled.apply(h + x).tanh()
        return h

    loss = loop(randn(STEPS, 3)).sum()
    loss.backward(retain_graph=True)
    monkeypatch.setattr(Scaled, "gain", 2.0)
    with pytest.raises(RuntimeError, match=r"reads `gain`, which has changed since loopfuse"):
        loss.backward()
