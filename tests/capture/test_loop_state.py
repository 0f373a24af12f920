"""Where loops keep their state and their outputs. Every `loop_*` must fuse and equal eager."""

import collections
import dataclasses

import pytest
import torch

from loop_cases import BATCH, STEPS, WIDTH, cases, cell, check_loop
from oracle import assert_fuses, randn


def loop_closure_state(xs, h, w):
    def advance(x):
        nonlocal h
        h = cell(x, h, w)
        return 2 * h

    return torch.stack([advance(x) for x in xs]), h


Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class State:
    h: torch.Tensor
    count: int = 0


def loop_state_in_containers(xs, h, w):
    pair, table, state = Pair(h, h), {"h": h}, State(h)
    for x in xs:
        pair = pair._replace(h=cell(x, pair.c, w), c=pair.h)
        table["h"] = table.get("h") * 0.5 + table.get("absent", 1)
        state = State(state.h + pair.h, state.count + 1)
    return pair, table, state.h, state.count


def loop_state_starts_as_none_or_number(xs, h, w):
    h, total = None, 0
    for x in xs:
        h = x if h is None else cell(x, h, w)
        total += h.pow(2).mean()
    return h, total


def loop_lagged_list(xs, h, w):
    ys = [h, h * 2]
    for x in xs:
        ys.append(cell(x, ys[-1], w) - 0.3 * ys[-2])
    return torch.stack(ys)


def loop_list_of_tuples(xs, h, w):
    states = [(h, h)]
    for t in range(len(xs)):
        a, b = states[t]
        states.append((cell(xs[t], b, w), a))
    return states


def loop_preallocated_list(xs, h, w):
    hs = [h] + [None] * len(xs)
    for t in range(len(xs)):
        hs[t + 1] = cell(xs[t], hs[t], w)
    return hs


def loop_no_batch(xs, h, w):
    h = h[0]
    for x in xs[:, 0]:
        h = torch.tanh(w @ h + x)
    return h


def loop_hebbian(xs, h, w):
    h = h[0]
    for x in xs[:, 0]:
        y = torch.tanh(w @ h + x)
        w = 0.9 * w + 0.1 * torch.outer(y, h)
        h = y
    return h, w


def loop_fast_weights_per_row(xs, h, w):
    fast = xs.new_zeros(BATCH, WIDTH, WIDTH)
    for x in xs:
        h = cell(x, h, w) + torch.bmm(fast, x.unsqueeze(2)).squeeze(2).tanh()
        fast = 0.5 * fast + torch.einsum("bi,bj->bij", h, x)
    return h


def loop_store_batch_first(xs, h, w):
    xs = xs.permute(1, 2, 0)
    out = xs.new_zeros(BATCH, STEPS + 1, WIDTH)
    for t in range(STEPS):
        h = cell(xs[..., t], h, w)
        out[:, t, :] = h
    return out


def loop_reads_its_output(xs, h, w):
    out = torch.zeros_like(xs)
    out[0] = h
    for t in range(1, len(xs)):
        out[t] = cell(xs[t], out[t - 1].clone(), w)
    return out


def loop_partial_stores(xs, h, w):
    out = xs.new_ones(2, STEPS, BATCH, WIDTH)
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        out[0, t] += h
        out[1, t, :, :2] = x[:, 1:3]
    return out


def loop_growing_cat(xs, h, w):
    out = xs.new_empty(0)
    for x in xs:
        h = cell(x, h, w)
        out = torch.cat([out, h[:, None]], dim=1)
    return out


def loop_only_the_last_value(xs, h, w):
    for x in xs:
        root = (h - h.detach()).abs().sum().sqrt().detach() + h.exp()
        h = cell(x, h, w)
    return root


def loop_subsampled_store(xs, h, w):
    out = xs.new_zeros(STEPS // 4, BATCH, WIDTH)
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        if t % 4 == 0:
            out[t // 4] = h
    return out


def loop_ring_buffer(xs, h, w):
    ring = xs.new_zeros(4, BATCH, WIDTH)
    for t, x in enumerate(xs):
        h = cell(x, h + ring[(t + 1) % 4], w)
        ring[t % 4] = h
    return h, ring


def loop_edits_state_in_place(xs, h, w):
    v, total = h.clone(), torch.zeros_like(h)
    for x in xs:
        v += x @ w
        v[v > 1] = 0
        v[:, 0] = 0.5
        total.add_(v, alpha=0.1)
    return v, total


def loop_edits_then_replaces_state(xs, h, w):
    first = v = h.clone()
    for x in xs:
        v += x
        v = v * 0.5
    return v, first


def loop_statistic_edited_without_gradients(xs, h, w):
    average = torch.zeros_like(h)
    for x in xs:
        h = cell(x, h, w) - average.clone()
        with torch.no_grad():
            average.mul_(0.9).add_(h, alpha=0.1)
    return h, average


def loop_records_in_a_dict(xs, h, w):
    record = collections.defaultdict(list)
    for x in xs:
        h = cell(x, h, w)
        record["h"].append(h)
    return torch.stack(record["h"])


def loop_inserts_in_front(xs, h, w):
    ys = []
    for x in reversed(xs.unbind()):
        h = cell(x, h, w)
        ys.insert(0, h)
    return torch.stack(ys)


def loop_delay_line(xs, h, w):
    line = [h, h * 2, h * 3]
    for x in xs:
        line.append(cell(x, line.pop(0), w))
    return line


def loop_edits_then_replaces_a_dict(xs, h, w):
    first = state = {"h": h}
    for x in xs:
        from torch import sin

        state["h"] = cell(x, state["h"], w)
        state = {key: sin(value) for key, value in state.items()}
    return state, first


def loop_replaces_then_edits_a_dict(xs, h, w):
    state = {"h": h}
    for x in xs:
        old, state = state, {"h": cell(x, state["h"], w)}
        old["h"] = x
    return state, old


def loop_hands_on_part_of_a_tuple(xs, h, w):
    state = (h, w)
    for x in xs:
        state = (cell(x, *state), state[1])
    return state, state[1] is w


def loop_hands_on_part_of_a_dict(xs, h, w):
    state = {"memory": [w], "h": h}
    for x in xs:
        state = {**state, "h": cell(x, state["h"], state["memory"][0])}
    return state


def loop_hands_on_a_tensor_that_it_edits(xs, h, w):
    total = h * 0
    state = [total, h]
    for x in xs:
        state = [state[0].add_(x), cell(x, state[1], w)]
    return state, state[0] is total


def loop_asks_whether_tensors_are_one(xs, h, w):
    first, tied = h, w
    for x in xs:
        h = cell(x, h, w) * (2 if h is first else 1) + (tied is w) + (x is w)
    return h


def loop_reads_a_window_of_its_output(xs, h, w):
    out = torch.cat([xs[:4] * h, torch.zeros_like(xs)])
    for n, x in enumerate(xs):
        out[n + 4] = cell(x, (out[n : n + 4] + xs[:4]).sin().sum(0), w)
    return out


def loop_reads_a_window_along_the_last_axis(xs, h, w):
    out = xs.movedim(0, -1).clone()
    for n in range(3, len(xs)):
        out[..., n] = cell(out[..., n], out[..., n - 3 : n].clone() @ w[0, :3], w)
    return out


def loop_reads_the_end_of_a_growing_cat(xs, h, w):
    path = h[None]
    for x in xs:
        path = torch.cat([path, cell(x, path[-1], w)[None]])
    return path


def loop_reads_a_growing_cat_before_and_after(xs, h, w):
    path, ends = xs[:3].transpose(0, 1), []
    for x in xs:
        path = torch.cat([path, cell(x, path[:, -3:-1].sum(1) * h, w)[:, None]], 1)
        h = path[:, -2] - path[:, -1]
        ends.append(path[:, -2:])
    return path, h, ends


def loop_stores_the_state_before_it_changes(xs, h, w):
    state, earlier = (h, {"c": h * 2, "count": 0}), []
    for x in xs:
        earlier.append(state)
        old, (h, rest) = state, state
        state = (cell(x, h, w), {"c": rest["c"] + h, "count": rest["count"] + 1})
    return earlier, old, state


def loop_stores_transitions(xs, h, w):
    state, transitions = (h, h * 2), [None] * len(xs)
    for t, x in enumerate(xs):
        following = (cell(x, state[1], w), state[0])
        transitions[t], state = (state, following), following
    return transitions


def loop_deque_as_filter_taps(xs, h, w):
    inputs, outputs = collections.deque([h, h * 2], maxlen=2), collections.deque([h * 3, h * 4])
    for x in xs:
        inputs.appendleft(x)
        outputs.append(cell(sum(inputs), outputs.popleft(), w))
    return list(inputs), list(outputs)


def loop_deletes_the_oldest(xs, h, w):
    line = [h, h * 2, h * 3]
    for x in xs:
        line.append(cell(x, line[0], w))
        del line[0]
    return line


def loop_growing_tuple(xs, h, w):
    ys = ()
    for x in xs:
        h = cell(x, h, w)
        ys += (h,)
    return ys


def loop_reads_back_what_it_stored(xs, h, w):
    out = torch.zeros_like(xs)
    for t, x in enumerate(xs):
        out[t] = h * 0.5 + x
        h = out[t]
    return out


def loop_updates_what_a_mask_selects(xs, h, w):
    threshold = w[0, 0]
    for x in xs:
        h = h * 0.5 + x
        fired, rows = h > 0, h.sum(1) > 0
        h[fired] = h[fired] ** 0.5 - x[fired]  # the root of the others would be NaN
        h[rows] -= threshold
    return h


def loop_edits_data_without_gradients(xs, h, w):
    w = w.clone()
    with torch.no_grad():
        for x in xs:
            h = cell(x, h, w)
            w.data += 0.1 * h.T @ x
    return h, w


def test_a_deque_fuses_once_it_is_full():
    def moving_average(xs):
        window, h = collections.deque(maxlen=6), xs[0]
        for x in xs:
            window.append(h)
            h = x + sum(window) / len(window)
        return h

    assert_fuses(moving_average, randn(STEPS, BATCH, WIDTH), eager_steps=6)


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(2)
def test_fuses(loop):
    check_loop(loop)
