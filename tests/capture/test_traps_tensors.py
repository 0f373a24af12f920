"""Traps in the memory and the shapes of tensors. Every `trap_*` must give eager's result."""

import collections

import numpy as np
import pytest
import torch

from loop_cases import cases, check_trap, falls_back, fuses


@falls_back
def trap_array_shares_the_output(xs, h):
    array = np.ones(40)
    tensor = torch.from_numpy(array)
    for t in range(39):
        tensor[t + 1] = tensor[t] * 0.9
        h = (h + xs[t] * array[t]).tanh()
    return h


@falls_back
def trap_two_tensors_on_one_array(xs, h):
    array = np.ones(41)
    before, after = torch.from_numpy(array[:-1]), torch.from_numpy(array[1:])
    for t in range(40):
        after[t] = before[t] * 0.9 + 1
    return before


@falls_back
def trap_carries_a_view_of_the_next_slot(xs, h):
    out, view = torch.zeros(41, 3, 4, dtype=h.dtype), h
    for t, x in enumerate(xs):
        out[t] = x
        h = h * 0.5 + view
        view = out[t + 1]
    return h


@falls_back
def trap_appends_a_view_of_the_next_slot(xs, h):
    out, views = torch.zeros(41, 3, 4, dtype=h.dtype), []
    for t, x in enumerate(xs):
        out[t] = x * 2
        views.append(out[t + 1])
    return torch.stack(views)


@falls_back
def trap_appends_views_of_a_ring(xs, h):
    ring, views = torch.zeros(4, 3, 4, dtype=h.dtype), []
    for t, x in enumerate(xs):
        ring[t % 4] = x * 2
        views.append(ring[t % 4])
    return torch.stack(views)


@falls_back
def trap_carries_a_view_of_a_ring(xs, h):
    ring, view = torch.zeros(2, 3, 4, dtype=h.dtype), h
    for t, x in enumerate(xs):
        ring[t % 2] = x
        h = h * 0.5 + view
        view = ring[(t + 1) % 2]
    return h


@falls_back
def trap_appends_edited_state_at_some_steps(xs, h):
    edited, fixed, ys = h.clone(), h * 2, []
    for t, x in enumerate(xs):
        edited += x
        ys.append(edited if t % 2 else fixed)
    return torch.stack(ys)


@falls_back
def trap_deque_holds_edited_state(xs, h):
    h, window = h.clone(), collections.deque([h * 2, h * 3], maxlen=2)
    for x in xs:
        h += 0.1 * (x + window[0])
        window.append(h)
    return list(window)


@fuses
def trap_length_read_from_a_view(xs, h):
    for part in (xs, xs[:30]):
        for t in range(20):
            h = (h + part[t] / part[:, 0].shape[0]).tanh()
    return h


@fuses
def trap_length_read_through_expand_as(xs, h):
    for part in (xs, xs[:30]):
        for t in range(20):
            h = (h + part[t] / len(h.expand_as(part))).tanh()
    return h


@falls_back
def trap_shape_edited_at_some_steps(xs, h):
    for t, x in enumerate(xs):
        total = h + x
        if t % 2:
            total.unsqueeze_(0)
        h = total.sum(0).tanh() + h * 0.5
    return h


@falls_back
def trap_selects_by_two_masks(xs, h):
    h, left = h.clone(), torch.eye(3, 4) > 0
    right = left.flip(1)
    for x in xs:
        h[left] = x[right] + h[left] * 0.5
    return h


@falls_back
def trap_data_edit_of_a_saved_result(xs, h):
    for x in xs:
        h = (h + x).tanh()
        h.data.clamp_(-0.5, 0.5)
    return h


@falls_back
def trap_data_edit_of_a_saved_operand(xs, h):
    for x in xs:
        total = h + x
        square = total * total
        total.data.clamp_(-0.5, 0.5)
        h = (square + total).tanh()
    return h


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)
