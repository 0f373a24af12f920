"""Modules, buffers and copies that a step makes."""

import copy

import pytest
import torch
from torch import nn

from loop_cases import cases, cell, check_loop, check_trap, falls_back, fuses


class Scaled(nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, x):
        return self.inner(x) * self.factor


def loop_wraps_a_module_at_each_step(xs, h, w):
    squash = nn.Tanh()
    for t, x in enumerate(xs):
        h = Scaled(Scaled(squash, t / 24), -1.0)(x + h @ w)
        torch.cuda.empty_cache()
    return h


def loop_registers_its_state_anew(xs, h, w):
    neuron = nn.Module()
    neuron.register_buffer("voltage", h)
    for x in xs:
        neuron.register_buffer("voltage", cell(x, neuron.voltage, w))
    return neuron.voltage, list(neuron.state_dict())


def loop_keeps_deep_copies(xs, h, w):
    state, trace = {"h": h.detach().clone(), "steps": [0]}, []
    for x in xs.detach():
        state["h"].mul_(0.5).add_(x)
        trace.append(copy.deepcopy(state))
    return trace


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_fuses(loop):
    check_loop(loop)


@falls_back
def trap_copies_of_views_share_memory(xs, h):
    h = h.detach()
    for x in xs.detach():
        whole, first = copy.deepcopy([h, h[0]])
        first.add_(1)
        h = (whole + x).tanh()
    return h


@fuses
def trap_one_tensor_twice_has_one_copy(xs, h):
    h = h.detach()
    for x in xs.detach():
        first, second = copy.deepcopy((h, h))
        first.add_(1)
        h = (second + x).tanh()
    return h


@falls_back
def trap_buffer_stops_being_saved(xs, h):
    neuron = nn.Module()
    neuron.register_buffer("voltage", h)
    for t, x in enumerate(xs):
        neuron.register_buffer("voltage", (x + neuron.voltage).tanh(), persistent=t % 2 == 0)
    return neuron.voltage, list(neuron.state_dict())


@fuses
def trap_last_module_outlives_the_loop(xs, h):
    for t, x in enumerate(xs):
        wrapper = Scaled(nn.Tanh(), t / 40)
        h = wrapper(h + x)
    return wrapper(h), len(list(wrapper.children()))


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)
