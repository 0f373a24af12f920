"""Loops inside TorchScript, against TorchScript itself."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import loopfuse
from loop_cases import cases
from oracle import assert_fuses, assert_same, assert_same_use, fallbacks, fusing, outcome, randn


@pytest.fixture(autouse=True)
def unoptimised():
    """From its second call on, TorchScript would draw random numbers in an order of its own."""
    with torch.jit.optimized_execution(False):
        yield


def fuses_over_a_tensor(xs: Tensor):
    h, ys = xs[0], []
    for x in xs:
        h = torch.tanh(0.5 * h + x)
        ys.append(h)
    return torch.stack(ys)


def fuses_counting_down(xs: Tensor, discount: float = 0.9, last: Tensor | None = None):
    total = torch.zeros_like(xs[0]) if last is None else last
    sums = torch.zeros_like(xs)
    i = len(xs) - 1
    while i >= 0:
        total = xs[i] + discount * total
        sums[i] = total
        i -= 1
    return sums


def fuses_by_column(xs: Tensor):
    xs = xs.transpose(0, 1)
    out = torch.zeros(xs.shape, dtype=xs.dtype, device=xs.device)
    for t in range(1, xs.size(1)):
        out[:, t] = torch.tanh(out[:, t - 1] + xs[:, t, :])
    return out


def fuses_with_the_step_as_a_number(xs: Tensor):
    h = xs[0]
    for t in range(len(xs) - 1, -1, -2):
        h = torch.tanh(h * (t / len(xs)) + xs[t]) + 0.01 * t
    return h


def fuses_with_a_swap(xs: Tensor):
    a, b = xs[0], xs[1]
    for t, x in enumerate(xs.unbind(0)):
        a, b = b, torch.sin(a + x)
        if t % 3 == 0:
            a = a * 0.5
    return a, b


def fuses_with_a_break(xs: Tensor):
    h, count = xs[0], 0
    for t in range(xs.shape[0]):
        h = 0.9 * h + xs[t].abs()
        count += 1
        if bool(h.sum() > 1e9) or t == 33:
            break
    return h, count


def fuses_with_noise(xs: Tensor):
    h = xs[0]
    for t in range(xs.shape[0]):
        h = F.dropout(torch.tanh(h + xs[t]), 0.3, True) + 0.1 * torch.randn_like(h)
    return h


def fuses_with_windows(xs: Tensor):
    h = xs[0]
    for t in range(xs.shape[0] - 3):
        h = torch.tanh(h + xs[t : t + 3].sum(0))
    return h


def fuses_what_the_script_would_run(xs: Tensor):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h + x) if torch.jit.is_scripting() else h
    return h


def fuses_in_place(xs: Tensor):
    v, spikes = torch.zeros_like(xs[0]), torch.zeros_like(xs)
    for t in range(xs.shape[0]):
        v = 0.9 * v + xs[t]
        fired = v > 1
        spikes[t] += fired.to(v.dtype) * v
        v[fired] = 0
    return v, spikes


def fuses_with_lists(xs: Tensor):
    states = [torch.zeros(xs.shape[1:], dtype=xs.dtype)] * 2
    gains, ys = torch.tensor([1.0, 0.5, 0.25, 2.0]), []
    for x in list(xs.unbind(0)):
        states[0] = torch.tanh(states[1] + gains * x)
        states[1] = 0.5 * states[0]
        ys.append(states[0][:, [0, 2]])
    ys.reverse()
    return {"ys": torch.stack([ys[-1]] + ys[1:])}


def fuses_with_a_dict(xs: Tensor):
    state = {"h": xs[0]}
    for x in xs:
        state["h"] = F.softmax(state["h"] + x, -1)
    return state


def fuses_with_mathematics(xs: Tensor):
    h = xs[0]
    for t in range(len(xs)):
        h = 0.9**t * h + math.sin(0.1 * t) * xs[t] + min(t, 5) + abs(t - 5) * math.exp(-t / 9)
        h = torch.where(h > 0, h, 0.1 * t).masked_fill(h > 9, math.sqrt(t))
    return h


def agrees_on_a_generator_that_wraps(xs: Tensor):
    h, seed = xs[0], 1
    for x in xs:
        seed = seed * 1103515245 + 12345
        h = 0.5 * h + x * (seed % 1000)
    return h


def agrees_on_a_sum_that_wraps(xs: Tensor):
    h, a, b = xs[0], 2**40, 2**41
    for x in xs:
        a, b = b, a + b
        h = 0.5 * h + x * (b % 7)
    return h


def agrees_on_floors_of_floats(xs: Tensor):
    h = xs[0]
    for t, x in enumerate(xs):
        h = 0.5 * h + x * ((t * 0.1) // 0.1)
    return h, 1.0 / (len(xs) - 40), math.isnan(1.0 % (len(xs) - 40.0))


def agrees_on_the_text_of_a_float(xs: Tensor):
    h = xs[0]
    for x in xs:
        h = 0.5 * h + x
    return h, f"{len(xs) / 40}"


@pytest.mark.parametrize("function", cases(globals(), "agrees_"))
def test_where_python_would_differ(function):
    scripted, xs = torch.jit.script(function), randn(40, 3, 4)
    with fallbacks():
        assert_same(loopfuse.compile(scripted, strict=True)(xs), scripted(xs))


@pytest.mark.parametrize("function", cases(globals(), "fuses_"))
def test_functions(function):
    xs = randn(40, 3, 4)
    assert_same_use(torch.jit.script(function), lambda model: outcome(model, [xs]))


class State(NamedTuple):
    h: Tensor
    c: Tensor


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(8, 12), nn.LayerNorm(4)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        keep, new, out = self.mix(torch.cat([x, state.h], -1)).chunk(3, 1)
        c = self.norm(keep.sigmoid() * state.c + new.tanh())
        h = out.sigmoid() * c.tanh()
        return h, State(h, c)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gain = Cell(), 2.0

    def forward(self, xs: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        inputs, state = xs.unbind(0), State(xs[0], xs[1])
        outputs = torch.jit.annotate(list[Tensor], [])
        for t in range(len(inputs)):
            out, state = self.cell(self.gain * inputs[t], state)
            outputs += [out]
        return torch.stack(outputs), (state.h, state.c)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.GRUCell(4, 4), nn.GRUCell(4, 4)])
        self.last, self.drop = nn.LSTMCell(4, 4), nn.Dropout(0.2)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, xs: Tensor):
        states, pair = [xs[0], xs[1]], (xs[2], xs[3])
        for x in xs:
            for layer, cell in enumerate(self.cells):
                x = cell(self.drop(x), states[layer])
                states[layer] = x
            pair = self.last(self.norm(x), pair)
        return states, pair


@pytest.mark.parametrize("kind", [Layer, Stack])
def test_modules(kind):
    xs = randn(40, 3, 4)
    assert_same_use(torch.jit.script(kind().double()), lambda model: outcome(model, [xs]))


def test_a_loaded_module_follows_its_attributes(tmp_path):
    torch.jit.script(Layer().double()).save(tmp_path / "layer.pt")
    layer, xs = torch.jit.load(tmp_path / "layer.pt"), randn(40, 3, 4)
    compiled = loopfuse.compile(layer, strict=True)
    assert_fuses(layer, xs)
    layer.gain = 0.5
    layer.cell.mix.weight = nn.Parameter(randn(12, 8))
    assert_same(compiled(xs), layer(xs))


def named(xs: Tensor, state: State) -> State:
    for x in xs:
        state = State(torch.tanh(state.c + x), state.h)
    return state


def test_named_tuples_keep_their_fields():
    xs = randn(40, 3)
    with fusing():
        result = loopfuse.compile(torch.jit.script(named))(xs, (xs[0], xs[1]))
    assert_same(result.c, named(xs, State(xs[0], xs[1])).c)


def test_arguments_are_converted_and_checked():
    scripted, xs = torch.jit.script(fuses_counting_down), randn(40, 3)
    compiled = loopfuse.compile(scripted)
    assert_same(compiled(xs, last=xs[0], discount=1), scripted(xs, 1, xs[0]))
    with pytest.raises(RuntimeError, match="argument 'discount'"):
        compiled(xs, "much")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = [0]

    def forward(self, xs: Tensor):
        h = xs[0]
        for t in range(len(xs)):
            h = torch.tanh(h + xs[t])
            self.steps.append(t)
        return h


def test_a_module_that_edits_itself_stays_in_torchscript():
    scripted = torch.jit.script(Counting())
    with fallbacks() as messages:
        loopfuse.compile(scripted, strict=True)(randn(40, 3))
    assert "inside TorchScript, with an attribute `steps`" in messages[0]
    assert scripted.steps == [0, *range(40)]


def past_the_end(xs: Tensor):
    h = xs[0]
    for t in range(len(xs) + 1):
        h = torch.tanh(h + xs[t])
    return h


def test_errors_are_of_torchscripts_kind():
    with fallbacks(), pytest.raises(RuntimeError, match="index 40"):
        loopfuse.compile(torch.jit.script(past_the_end))(randn(40, 3))
