"""Loops as people write them. Every function named `loop_*` must fuse and equal eager."""

import collections
import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from oracle import assert_fuses, randn
from workloads import SurrogateSpike

STEPS, BATCH, WIDTH = 24, 3, 5


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def loop_reversed(xs, h, w):
    ys = []
    for t in reversed(range(len(xs))):
        h = cell(xs[t], h, w)
        ys.append(h)
    return torch.stack(ys[::-1])


def loop_offset_and_strided(xs, h, w):
    for t in range(1, len(xs), 2):
        h = cell(xs[t] - xs[t - 1], h, w)
    return h, t


def loop_index_wraps_at_first_step(xs, h, w):
    for t in range(len(xs)):
        h = cell(xs[t - 1], h, w)
    return h


def loop_split_zip_enumerate(xs, h, w):
    ys = []
    for t, (a, b) in enumerate(zip(xs.split(1), torch.unbind(xs.cos(), dim=0), strict=False), 3):
        h = cell(a.squeeze(0) * b, h, w) / t
        ys += [h.unsqueeze(1)]
    return torch.cat(ys, dim=1)


def loop_counting_while(xs, h, w):
    t, ys = 0, []
    while t < xs.size(0):
        h = cell(xs[t], h, w)
        ys.append(h)
        t += 1
    return torch.stack(ys), t


def loop_while_on_float_time(xs, h, w):
    time, dt, times = 0.0, 0.1, []
    while time < 2:
        h = h + dt * cell(math.sin(time), h, w)
        time += dt
        times.append(time)
    return h, times


def loop_comprehension(xs, h, w):
    return torch.stack([h := cell(x, h, w) for x in xs])


def loop_closure_state(xs, h, w):
    def advance(x):
        nonlocal h
        h = cell(x, h, w)
        return 2 * h

    return torch.stack([advance(x) for x in xs]), h


def loop_layers_inside(xs, h, w):
    hs, ws = [h, h], [w, w.T]
    for x in xs:
        for i in range(2):
            x = hs[i] = cell(x, hs[i], ws[i])
    return hs


def loop_layers_outside(xs, h, w):
    for weight in (w, w.T):
        ys, state = [], h
        for x in xs:
            state = cell(x, state, weight)
            ys.append(state)
        xs = ys
    return torch.stack(xs)


def loop_sub_steps(xs, h, w):
    for x in xs:
        for _ in range(3):
            h = h + 0.1 * cell(x, h, w)
    return h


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


def loop_unit_slices_and_windows(xs, h, w):
    ys = []
    for t in range(len(xs) - 2):
        h = cell(xs[t : t + 1].sum(0) + xs[t : t + 3].mean(0), h, w)
        ys.append(h)
    return torch.stack(ys, -1)


def loop_list_of_tensors(xs, h, w):
    inputs, gains = list(xs), [0.1 * t for t in range(STEPS)]
    for t in range(len(inputs)):
        h = cell(inputs[t], h, w) * gains[t]
    return h


def loop_index_as_data(xs, h, w):
    lengths, dt = torch.tensor([24, 7, 13]), 0.05
    for t in range(STEPS):
        new = cell(xs[t % 5] * (t * dt) + math.sin(t) + np.exp(-t * dt), h, w)
        h = torch.where((t < lengths)[:, None], new, h) + torch.full((1,), t / 9, dtype=h.dtype)
    return h


def loop_periodic_branch(xs, h, w):
    slow, samples = h * 0, []
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        if t % 3 == 1:
            slow = (slow + h) / (slow + h).norm()
            samples.append(slow)
        h = h + (slow if t % 2 else -slow)
    return h, torch.stack(samples)


def loop_untaken_branch_has_infinite_derivative(xs, h, w):
    for t, x in enumerate(xs):
        level = (t % 2) * h.exp()
        if t % 2 == 1:
            h = level.log() * 0.5 + x
        else:
            h = cell(x, h, w)
    return h


def loop_subsampled_store(xs, h, w):
    out = xs.new_zeros(STEPS // 4, BATCH, WIDTH)
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        if t % 4 == 0:
            out[t // 4] = h
    return out


def loop_different_first_and_last_step(xs, h, w):
    for t, x in enumerate(xs):
        if t == 0:
            h = h * 2
        h = cell(x, h, w)
        if t == len(xs) - 1:
            h = h - 1
    return h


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


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, scale=1.0, **kwargs):
        return function(*args, **kwargs) * scale

    return wrapper


def loop_ordinary_python(xs, h, w):
    step, options = functools.partial(logged(cell), w=w), {"act": "relu"}
    for x in xs:
        assert x.shape == h.shape, "shapes differ"
        try:
            gain = options["gain"]
        except KeyError:
            gain = 2
        if isinstance(h, tuple):
            h = h[0]
        parts = [f(h) for f in (torch.sin, lambda z: z * gain)]
        h = getattr(F, options["act"])(step(x, sum(parts), scale=0.5))
    return h


def loop_asserts_on_values(xs, h, w):
    for x in xs:
        h = cell(x, h, w)
        assert not h.isnan().any()
    return h


def loop_branches_on_a_fixed_tensor(xs, h, w):
    flag, rate = torch.tensor(1), torch.tensor(0.25, dtype=torch.float64)
    for x in xs:
        if flag == 1:
            h = cell(x, h, w) * rate.item()
    return h


def loop_no_grad_region(xs, h, w):
    for x in xs:
        with torch.no_grad():
            scale = h.abs().amax(1, keepdim=True) + 1
        h = cell(x, h / scale, w) + h.data
    return h


def loop_statistic_edited_without_gradients(xs, h, w):
    average = torch.zeros_like(h)
    for x in xs:
        h = cell(x, h, w) - average.clone()
        with torch.no_grad():
            average.mul_(0.9).add_(h, alpha=0.1)
    return h, average


def loop_inside_a_loop_that_cannot_fuse(xs, h, w):
    results = []
    for _ in range(5):
        for x in xs:
            h = cell(x, h, w)
        results.append(h.sum().item() > 0)
    return h, results


def loop_rows_interact(xs, h, w):
    for x in xs:
        h = cell(x, h - h.mean(0), w) + (h @ h.T).softmax(1) @ x
    return h


def loop_unknown_ops_off_the_recurrence(xs, h, w):
    ys = []
    for x in xs:
        h = cell(x.sort(1).values, h, torch.linalg.matrix_exp(w * 0.1))
        ys.append(torch.lgamma(h + 2))
    return torch.stack(ys)


def loop_unused_output_has_infinite_derivative(xs, h, w):
    log = []
    for x in xs:
        h = cell(x, h, w)
        log.append(h.relu().sqrt())
    return h, torch.stack(log).detach()


def loop_records_in_a_dict(xs, h, w):
    record = collections.defaultdict(list)
    for x in xs:
        h = cell(x, h, w)
        record["h"].append(h)
    return torch.stack(record["h"])


def loop_greedy_decoding(xs, h, w):
    token, tokens = torch.zeros(BATCH, dtype=torch.int64), []
    for _ in range(STEPS):
        h = cell(F.embedding(token, w) + F.one_hot(token, WIDTH), h, w)
        token = h.argmax(1)
        tokens.append(token)
    return h, torch.stack(tokens)


def loop_attention_over_a_fixed_context(xs, h, w):
    keys = xs.transpose(0, 1)
    for _ in range(STEPS):
        scores = torch.bmm(keys @ w, h[:, :, None]).softmax(1)
        h = cell((scores * keys).sum(1), h, w)
    return h


def loop_narrow_integers(xs, h, w):
    count, lengths = torch.zeros(BATCH, WIDTH, dtype=torch.uint8), torch.tensor([9, 24, 3]).int()
    for t, x in enumerate(xs):
        count = count * 3 + (h > 0).byte() - 1
        h = cell(x, h, w) * (t < lengths).int()[:, None] + count / 255
    return h, count


def loop_over_numpy_times(xs, h, w):
    gains = np.linspace(1, 2, STEPS)
    for i, time in enumerate(np.arange(STEPS) * 0.1):
        h = cell(xs[i] * np.sin(time), h, w) * gains[i]
    for i in np.arange(STEPS):
        h = cell(xs[i], h, w)
    return h


def loop_over_a_tensor_of_indices(xs, h, w):
    resets, gaps = torch.arange(STEPS) % 5 == 0, torch.linspace(0, 1, STEPS)
    for t in torch.arange(STEPS):
        h = cell(xs[t], h, w) * math.exp(-gaps[t].item())
        if resets[t]:
            h = torch.zeros_like(h)
    return h


def loop_indexes_by_a_computed_tensor(xs, h, w):
    counts = torch.zeros(WIDTH, dtype=torch.float64)
    for x in xs:
        winner = h[0].argmax()
        counts[winner] += 1
        h = cell(x + w[winner] + x[:, winner, None], h, w)
    return h, counts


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


class Clipped(torch.autograd.Function):
    """Two outputs, and a backward that is not linear."""

    @staticmethod
    def forward(x, limit):
        return x.sin(), x * limit

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, first, second):
        gradient = (first + second).clamp(-ctx.limit, ctx.limit)
        gradient[gradient.abs() < 0.01] = 0
        return gradient, None


def loop_custom_function(xs, h, w):
    for x in xs:
        a, b = Clipped.apply(cell(x, h, w), 0.3)
        h = a + b
    return h


def loop_custom_function_is_recomputed(xs, h, w):
    for x in xs:
        h = cell(x, h * (1 - SurrogateSpike.apply(h - 0.2).detach()), w)
    return h


def loop_edits_then_replaces_a_dict(xs, h, w):
    first = state = {"h": h}
    for x in xs:
        from torch import sin

        state["h"] = cell(x, state["h"], w)
        state = {key: sin(value) for key, value in state.items()}
    return state, first


@torch.jit.script
def scripted_cell(x, h, w):
    return torch.tanh(x + h @ w) * torch.sigmoid(h)


def loop_scripted_cell(xs, h, w):
    for x in xs:
        h = scripted_cell(x, h, w)
    return h


@pytest.mark.parametrize("name", [name for name in dir() if name.startswith("loop_")])
def test_fuses(name):
    torch.manual_seed(0)
    xs, h, w = randn(STEPS, BATCH, WIDTH), randn(BATCH, WIDTH), randn(WIDTH, WIDTH, grad=False) / 2
    assert_fuses(globals()[name], xs, h, w.requires_grad_())
