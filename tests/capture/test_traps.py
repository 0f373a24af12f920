"""Loops that change their behaviour late, or in ways that a recording cannot see.

Every function named `trap_*` must give eager's result, fused or not. They return their side
effects too, so those must happen exactly as often.
"""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from loop_cases import cases, check_trap, ends_early, falls_back, fuses

CALLS = 0


@fuses
def trap_counter_switches_late(xs, h):
    count = 0
    for x in xs:
        count += 1
        h = (h + x).tanh() if count < 31 else h * 0.5
    return h, count


@fuses
def trap_edits_in_place_at_some_steps(xs, h):
    total = h.detach() * 0
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        if t % 3 == 0:
            total.add_(x.detach())
    return h, total


@fuses
def trap_nonlinear_counter(xs, h):
    a, b = 1, 1
    for x in xs:
        a, b = b, (a + b) % 7
        h = (h + x * a).tanh()
    return h, a, b


@fuses
def trap_global_counter(xs, h):
    global CALLS
    CALLS = 0
    for x in xs:
        CALLS += 1
        h = (h + x / CALLS).tanh()
    return h, CALLS


@fuses
def trap_tensor_from_a_list_of_tensors(xs, h):
    for x in xs:
        h = (h + x).tanh() * torch.tensor([x.detach()[0, 1], 2.0], dtype=h.dtype).sum()
    return h


@falls_back
def trap_index_from_a_list_of_tensors(xs, h):
    for x in xs:
        h = (h + x).tanh() + x[:, [h[0].argmax(), h[1].argmax()]].sum()
    return h


@falls_back
def trap_iterator(xs, h):
    gains = itertools.cycle([1.0, 1.0, 1.0, 1.0, 1.0, 2.0])
    for x in xs:
        h = (h + x * next(gains)).tanh()
    return h, next(gains)


@fuses
def trap_python_random(xs, h):
    random.seed(1)
    for x in xs:
        h = (h + x).tanh() if random.random() < 0.9 else -h
    return h, random.random()


@falls_back
def trap_numpy_state(xs, h):
    generator, gain = np.random.default_rng(0), np.ones(1)
    for x in xs:
        gain *= 0.99
        h = (h + x * float(gain[0]) + generator.normal()).tanh()
    return h, float(gain[0])


@fuses
def trap_break_on_index(xs, h):
    for t, x in enumerate(xs):
        if t == 29:
            break
        h = (h + x).tanh()
    else:
        h = h * 0
    return h, t


@fuses
def trap_break_on_value(xs, h):
    total = h.abs()
    for t, x in enumerate(xs):
        total = total + x.abs()
        if total.mean() > 20:
            break
    return total, t


@fuses
def trap_continue_and_return(xs, h):
    for t, x in enumerate(xs):
        if t % 5 == 4:
            continue
        h = (h + x).tanh()
        if t > 33:
            return h, t
    return None


@fuses
def trap_branch_on_value(xs, h):
    for x in xs:
        h = h + x.abs()
        if h.sum() > 100:
            h = h * 0.1
    return h


@falls_back
def trap_item_feeds_back(xs, h):
    losses = []
    for x in xs:
        losses.append(round(h.mean().item(), 6))
        h = (h + x * losses[-1]).tanh()
    return h, losses


@falls_back
def trap_appends_the_tensor_that_it_edits(xs, h):
    h, ys = h.detach().clone(), []
    for x in xs.detach():
        h += x
        ys.append(h)
    return torch.stack(ys)


@falls_back
def trap_edits_the_previous_output(xs, h):
    h, ys = h.detach().clone(), []
    for x in xs.detach():
        h += x
        h = h.tanh()
        ys.append(h)
    return torch.stack(ys)


@fuses
def trap_two_names_for_edited_state(xs, h):
    a = b = torch.zeros_like(h)
    for x in xs.detach():
        a += x
        b *= 0.5
    return a, b


@falls_back
def trap_view_of_edited_state(xs, h):
    state = h.detach().clone()
    first = state[0]
    for x in xs.detach():
        state += x * first.tanh()
    return state


@fuses
def trap_edits_its_input_ahead(xs, h):
    xs = xs.detach().clone()
    for t in range(len(xs) - 1):
        xs[t + 1] += 0.5 * xs[t]
    return xs


@falls_back
def trap_edits_the_tensor_that_it_runs_over(xs, h):
    xs = xs.detach().clone()
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        xs[(t + 3) % len(xs)] = 1.0
    return h, xs


@falls_back
def trap_output_aliases_input(xs, h):
    xs = xs.detach().clone()
    out = xs[1:]
    for t in range(len(out)):
        out[t] = xs[t].tanh() + 1
    return xs


@fuses
def trap_writes_one_slot_twice(xs, h):
    out = torch.zeros_like(xs.detach())
    for t in range(len(xs) - 1):
        out[t] = out[t].clamp(max=0.5)
        out[t + 1] = out[t] + xs[t].detach()
    return out


@fuses
def trap_accumulates_into_repeated_slots(xs, h):
    out = torch.zeros_like(xs)
    for t, x in enumerate(xs):
        out[t // 4] += x
    return out


@fuses
def trap_edits_last_state_before_stack(xs, h):
    ys = []
    for x in xs:
        h = h * 0.5 + x
        ys.append(h)
    h.zero_()
    return torch.stack(ys), ys[-1] is h


@fuses
def trap_stacks_twice(xs, h):
    ys, same = [], []
    for x in xs:
        h = h * 0.5 + x
        ys.append(h)
        same.append(h)
    first = torch.stack(ys)
    first += 1
    second = torch.stack(same)
    second *= 2
    return first, second, torch.stack(ys)


@fuses
def trap_list_has_another_name(xs, h):
    ys = []
    holder = {"ys": ys}
    for x in xs:
        h = (h + x).tanh()
        ys.append(h)
    return len(holder["ys"]), torch.stack(holder["ys"])


@fuses
def trap_list_is_used_by_the_next_loop(xs, h):
    ys = []
    for x in xs:
        h = (h + x).tanh()
        ys.append(h)
    for t in range(len(xs)):
        h = h * ys[t] + len(ys)
    for x in xs:
        ys += [x * 2]
    return h, torch.stack(ys)


@falls_back
def trap_list_grows_while_iterated(xs, h):
    items = list(xs[:8])
    for item in items:
        h = (h + item).tanh()
        if len(items) < 20:
            items.append(h)
    return h, len(items)


@falls_back
def trap_states_swap_places(xs, h):
    a, b = {"h": h, "gain": 0.5}, {"h": -h, "gain": 2.0}
    for x in xs:
        a["h"] = (a["h"] * a["gain"] + x).tanh()
        a, b = b, a
    return a, b


@fuses
def trap_one_list_under_two_names(xs, h):
    first = second = [h]
    for x in xs:
        first[0] = (first[0] + x).tanh()
        second[0] = second[0] * 0.5
    return first, second


@falls_back
def trap_edits_the_state_that_it_stored(xs, h):
    state, history = {"h": h}, []
    for x in xs:
        state["h"] = state["h"] + x
        state = {"h": state["h"].tanh()}
        history.append(state)
    return history


@fuses
def trap_queue(xs, h):
    queue = [h, h * 2, h * 3]
    for x in xs:
        queue.append((queue.pop(0) + x).tanh())
    return queue


@fuses
def trap_shapes_change_late(xs, h):
    items = [*xs[:30], *xs[30:, :1]]
    for x in items:
        h = (h + x).tanh()
    return h


@fuses
def trap_dtype_changes_late(xs, h):
    gains = [1] * 20 + [0.5] * 20
    count = torch.zeros(3, dtype=torch.int64)
    for t in range(len(xs)):
        count = count + gains[t]
    return count


@fuses
def trap_number_becomes_a_float(xs, h):
    count = torch.zeros(3, dtype=torch.int64)
    for t in range(len(xs)):
        count = count * 1 + max(0, t - 30.5)
    return count


@fuses
def trap_late_exception_is_handled(xs, h):
    for t, x in enumerate(xs):
        try:
            h = (h + x / (t - 25) + math.sqrt(35 - t) + 1 / (t - 25)).tanh().nan_to_num()
        except (ZeroDivisionError, ValueError):
            h = h * 0.5
    return h.detach()


@falls_back
def trap_late_index_error_is_handled(xs, h):
    index = torch.zeros(1, dtype=torch.int64)
    for _ in range(50):
        try:
            h = (h + xs.index_select(0, index)[0]).tanh()
        except (IndexError, RuntimeError):
            h = h * 0.5
        index = index + 1
    return h


@ends_early
def trap_late_assertion_is_handled(xs, h):
    h = h.abs()
    try:
        for t, x in enumerate(xs):
            h = h + x.abs()
            assert (h < 25).all()
    except AssertionError:
        pass
    return h, t


@falls_back
def trap_gradient_hook(xs, h):
    for x in xs:
        h = (h + x).tanh()
        h.register_hook(lambda gradient: gradient * 0.5)
    return h


@fuses
def trap_module_hook(xs, h):
    layer, seen = nn.Tanh(), []
    for round_ in range(2):
        for x in xs:
            h = layer(h + x)
        layer.register_forward_hook(lambda module, args, out, r=round_: seen.append(r) or out * 2)
    return h, seen


@fuses
def trap_function_changes_between_runs(xs, h):
    for activation in (torch.tanh, torch.sin, lambda z: z.cos(), lambda z: z.sigmoid(), math_free):
        for x in xs:
            h = activation(h + x)
    return h


def math_free(z, gain=0.5):
    return z * gain


@fuses
def trap_closure_value_changes_between_runs(xs, h):
    for power in (2, 3):

        def step(z, power=power):
            return z.tanh() ** power

        for x in xs:
            h = step(h + x)
    return h


@fuses
def trap_truncated_backpropagation(xs, h):
    ys = []
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        if t % 6 == 5:
            h = h.detach()
        ys.append(h)
    return torch.stack(ys)


@falls_back
def trap_masked_alias_is_edited(xs, h):
    a, b = torch.zeros_like(h), torch.ones_like(h)
    for t, x in enumerate(xs.detach()):
        target = a if t % 2 else b
        target += x
    return a, b


@fuses
def trap_edit_through_data(xs, h):
    for x in xs:
        h = h * 0.9 + x
        h.data.clamp_(-1, 1)
    return h


@fuses
def trap_variable_survives_the_loop(xs, h):
    last = None
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        if t < 20:
            last = h * 3
    return h, last, x


@fuses
def trap_final_state_views_share_memory(xs, h):
    for x in xs.detach():
        h = (h.detach() + x).tanh()
        part = h[0]
    h.zero_()
    return part


@fuses
def trap_batch_norm_statistics(xs, h):
    norm = nn.BatchNorm1d(4, dtype=torch.float64)
    for x in xs:
        h = norm(h + x)
    return h, norm.running_mean, norm.num_batches_tracked


@fuses
def trap_counter_tensor(xs, h):
    count = torch.zeros((), dtype=torch.int64)
    for x in xs:
        count += 1
        h = (h + x).tanh() if count < 30 else h * 0.5
    return h, count


class Counting(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Counting.calls += 1
        return gradient * (1 + Counting.calls % 2)


@falls_back
def trap_backward_with_state(xs, h):
    for x in xs:
        h = Counting.apply(h + x).tanh()
    return h


@fuses
def trap_slice_is_clipped_late(xs, h):
    for t in range(len(xs)):
        h = (h + xs[t : t + 4].mean(0) + xs[t - 2 : t].sum(0)).tanh()
    return h


@fuses
def trap_negative_zero_and_nan(xs, h):
    results = []
    for bound in (0.0, -0.0, math.nan):
        y = h
        for _ in xs:
            y = (h.abs() / bound).sign().nan_to_num() + y * 0.5
        results.append(y.detach())
    return results


@falls_back
def trap_generator_and_locals(xs, h):
    def pairs():
        yield from zip(xs, xs.flip(0), strict=True)

    for a, b in pairs():
        h = (h + a * b).tanh()
    return h, sorted(locals())


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)
