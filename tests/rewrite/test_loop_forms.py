"""What loops run over, and how they use their index. Every `loop_*` must fuse and equal eager."""

import math

import numpy as np
import pytest
import torch

from loop_cases import STEPS, cases, cell, check_loop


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


def loop_different_first_and_last_step(xs, h, w):
    for t, x in enumerate(xs):
        if t == 0:
            h = h * 2
        h = cell(x, h, w)
        if t == len(xs) - 1:
            h = h - 1
    return h


def loop_inside_a_loop_that_cannot_fuse(xs, h, w):
    results = []
    for _ in range(5):
        for x in xs:
            h = cell(x, h, w)
        results.append(h.sum().item() > 0)
    return h, results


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


def loop_reversed_list_of_pairs(xs, h, w):
    for t, x in reversed(list(enumerate(xs))):
        h = cell(x / (t + 1), h, w)
    return h


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_fuses(loop):
    check_loop(loop)
