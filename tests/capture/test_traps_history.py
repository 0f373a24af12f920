"""Traps in state that grows, or that each step replaces. Every `trap_*` gives eager's result."""

import pytest
import torch

import loopfuse
from loop_cases import cases, check_trap, falls_back
from oracle import assert_same, randn


@falls_back
def trap_growing_cat_read_from_the_front(xs, h):
    path = h[None]
    for x in xs:
        path = torch.cat([path, (x + path[-1] + path[1:].sum(0)).tanh()[None]])
    return path


@falls_back
def trap_growing_cat_measured(xs, h):
    path = h[None]
    for x in xs:
        path = torch.cat([path, (x + path[-1] / len(path)).tanh()[None]])
    return path


@falls_back
def trap_growing_cat_kept_before_it_grows(xs, h):
    path, earlier = h[None], []
    for x in xs:
        earlier.append(path)
        path = torch.cat([path, (x + path[-1]).tanh()[None]])
    return earlier


@falls_back
def trap_growing_cat_in_two_variables(xs, h):
    path, last = h[None], h[None]
    for x in xs:
        step = (x + path[-1] + last.mean(0)).tanh()
        last, path = path, torch.cat([path, step[None]])
    return path, last


@falls_back
def trap_growing_cat_read_at_a_moving_place(xs, h):
    path = xs[:3]
    for t, x in enumerate(xs):
        path = torch.cat([path, (x + path[-1 - t % 3] + path[:, t % 3].mean(0)).tanh()[None]])
    return path


@falls_back
def trap_appends_to_a_list_that_it_replaces(xs, h):
    current, chunks = [h], []
    for x in xs:
        h = (h + x).tanh()
        current.append(h)
        chunks.append(current)
        current = [2 * h]
    return chunks


@falls_back
def trap_adds_a_key_to_a_dict_that_it_replaces(xs, h):
    state, history = {"h": h}, []
    for x in xs:
        state["y"] = (state["h"] + x).tanh()
        history.append(state)
        state = {"h": state["y"] * 2}
    return history


@falls_back
def trap_indexes_a_tuple_that_it_replaces(xs, h):
    pair = (h, h * 2)
    for t, x in enumerate(xs):
        pair = ((pair[t % 2] + x).tanh(), pair[0])
    return pair


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)


@pytest.mark.parametrize(
    "trap", [trap_adds_a_key_to_a_dict_that_it_replaces, trap_growing_cat_read_at_a_moving_place]
)
def test_what_the_first_release_ran_only_warns_when_strict(trap):
    args = randn(40, 3, 4), randn(3, 4)
    with pytest.warns(loopfuse.FallbackWarning):
        assert_same(loopfuse.compile(trap, strict=True)(*args), trap(*args))
