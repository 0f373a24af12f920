"""Traps in state that grows, or that each step replaces. Every `trap_*` gives eager's result."""

import pytest
import torch

import loopfuse
from loop_cases import cases, check_trap, falls_back, fuses
from oracle import assert_same, randn


@fuses
def trap_growing_cat_read_from_the_front(xs, h):
    path = h[None]
    for x in xs:
        path = torch.cat([path, (x + path[-1] + path[1:].sum(0)).tanh()[None]])
    return path


@fuses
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


@fuses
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


@fuses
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


@falls_back
def trap_list_is_read_back_while_its_first_element_is_edited(xs, h):
    xs, h = xs.detach(), h.detach().clone()
    states = [h]
    for x in xs:
        h.mul_(0.5).add_(x)
        states.append(torch.stack(states).mean(0).tanh())
    return states


@falls_back
def trap_list_is_read_back_and_holds_one_tensor_that_is_edited(xs, h):
    xs, h = xs.detach(), h.detach().clone()
    states = [h * 2]
    for x in xs:
        h.mul_(0.5).add_(torch.stack(states).mean(0).tanh() + x)
        states.append(h)
    return states


@falls_back
def trap_next_step_edits_what_is_in_a_delay_line(xs, h):
    xs, h = xs.detach(), h.detach().clone()
    line = list(xs[:5].clone())
    for t, x in enumerate(xs):
        h.mul_(0.5)
        h = (h + x + line[(t + 3) % 5]).tanh()
        line[t % 5] = h
    return line


@falls_back
def trap_next_step_edits_what_is_in_a_list_that_is_read_back(xs, h):
    xs, h = xs.detach(), h.detach().clone()
    states = [h * 2]
    for x in xs:
        h.mul_(0.5)
        h = (h + x + torch.stack(states).mean(0)).tanh()
        states.append(h)
    return states


@falls_back
def trap_element_of_a_delay_line_is_edited(xs, h):
    xs, line = xs.detach(), list(xs[:5].detach().clone())
    for t, x in enumerate(xs):
        line[(t + 3) % 5].mul_(0.5)
        line[t % 5] = (x + line[(t + 4) % 5]).tanh()
    return line


@fuses
def trap_piece_is_edited_between_two_cats(xs, h):
    xs, h, path = xs.detach(), h.detach(), xs[:3].detach()
    for x in xs:
        piece = (h + x)[None]
        path = torch.cat([path, piece])
        piece.mul_(0.5)
        path = torch.cat([path, piece])
        piece.add_(1)
        h = (path[-2] + piece[0]).tanh()
    return path


@fuses
def trap_piece_is_edited_after_its_cat(xs, h):
    xs, h, path = xs.detach(), h.detach(), xs[:3].detach()
    for x in xs:
        piece = (h + x)[None]
        path = torch.cat([path, piece])
        h = piece.mul_(0.5)[0].tanh()
    return path


@falls_back
def trap_same_parts_are_joined_again_after_an_edit(xs, h):
    xs, h, path = xs.detach(), h.detach(), xs[:3].detach()
    for x in xs:
        piece = (h + x)[None]
        whole = torch.cat([path, piece])
        piece.mul_(0.5)
        h, path = whole.mean(0).tanh(), torch.cat([path, piece])
    return path


@fuses
def trap_list_of_one_position_gives_a_copy(xs, h):
    xs = xs * 1
    for t in range(-5, len(xs)):
        x = xs[[t]]
        h = (h + x.mul_(2)[0]).tanh()
    return h, xs


@fuses
def trap_narrow_position_wraps_around(xs, h):
    at = torch.tensor(2**31 - 20, dtype=torch.int32)
    for t in range(len(xs)):
        h = (h + xs[int((at + t) % 7)]).tanh()
    return h


@falls_back
def trap_growing_cat_kept_after_it_grows(xs, h):
    path, versions = h[None], []
    for x in xs:
        path = torch.cat([path, (x + path.mean(0)).tanh()[None]])
        versions.append(path)
    return versions


@falls_back
def trap_growing_cat_kept_in_a_tuple_and_never_read(xs, h):
    path, versions = h[None], []
    for x in xs:
        h = (h + x).tanh()
        path = torch.cat([path, h[None]])
        versions.append((h, path))
    return versions


@falls_back
def trap_length_of_a_history_as_a_shift(xs, h):
    states = [h]
    for t, x in enumerate(xs, 1):
        states.append((x + torch.stack(states).mean(0)).roll(t, 1).tanh())
    return states


@falls_back
def trap_length_of_a_history_as_the_bound_of_a_draw(xs, h):
    torch.manual_seed(0)
    states = [h]
    for t, x in enumerate(xs, 1):
        states.append((x + torch.stack(states).mean(0) + torch.randint(t, (4,)) / t).tanh())
    return states


def test_the_largest_of_no_rows_raises():
    def run(xs, h):
        for t, x in enumerate(xs):
            h = (x + h[(x[:, 0] > 100) | (t < 10)].amax(0)).tanh()
        return h

    with pytest.raises(IndexError, match="non-zero size"):
        loopfuse.compile(run)(randn(30, 3, 4), randn(3, 4))


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)


def test_what_the_first_release_ran_only_warns_when_strict():
    trap = trap_indexes_a_tuple_that_it_replaces
    args = randn(40, 3, 4), randn(3, 4)
    with pytest.warns(loopfuse.FallbackWarning):
        assert_same(loopfuse.compile(trap, strict=True)(*args), trap(*args))
