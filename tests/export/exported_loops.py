"""Loops for the export tests. Each takes a Cell and a tensor of (time, batch, WIDTH)."""

import collections
import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

import loopfuse

WIDTH = 4
LOOPS = {}
State = collections.namedtuple("State", "h c")


class Cell(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.dt = loop, 0.1
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.layers = nn.ModuleList(nn.GRUCell(WIDTH, WIDTH) for _ in range(2))
        self.lstm, self.embed = nn.LSTMCell(WIDTH, WIDTH), nn.Embedding(2, WIDTH)

    def step(self, x, h):
        return torch.tanh(self.mix(h) + x)

    def forward(self, xs):
        return self.loop(self, xs)


def loop(function):
    LOOPS[function.__name__] = function
    return function


def run(cell, xs, order):
    h, out = torch.zeros_like(xs[0]), []
    for t in order:
        h = cell.step(xs[t], h)
        out.append(h)
    return out


@loop
def both_directions(cell, xs):
    steps = len(xs)
    forward = run(cell, xs, range(steps))
    backward = run(cell, xs, range(steps - 1, -1, -1))
    return torch.cat([torch.stack(forward), torch.stack(backward[::-1])], dim=-1)


@loop
def reversed_range(cell, xs):
    out = run(cell, xs, reversed(range(int(xs.shape[0]))))
    out.reverse()
    return torch.stack(out, 1)


@loop
def inserted_in_front(cell, xs):
    h, out = torch.zeros_like(xs[0]), []
    for x in reversed(xs.unbind()):
        h = cell.step(x, h)
        out.insert(0, h)
    return torch.stack(out)


@loop
def every_other_step(cell, xs):
    return run(cell, xs, range(0, len(xs), 2))[-1]


@loop
def last_output_only(cell, xs):
    h = xs.new_zeros(xs.size(1), WIDTH)
    for t, x in enumerate(xs):
        h = cell.step(x, h)
        y = cell.head(h)
    return y / (t + 1), x


@loop
def stacked_layers(cell, xs):
    inputs = xs
    for layer in cell.layers:
        h, outputs = None, []
        for t in range(len(inputs)):
            h = layer(inputs[t], h)
            outputs.append(h)
        inputs = outputs
    return torch.stack(inputs)


@loop
def over_an_earlier_list(cell, xs):
    h, out = torch.zeros_like(xs[0]), []
    for x, first in zip(xs, run(cell, xs, range(len(xs))), strict=True):
        h = cell.step(x * first, h)
        out.append(h.unsqueeze(1))
    return torch.cat(out, dim=1)


@loop
def layers_in_the_step(cell, xs):
    states, out = [torch.zeros_like(xs[0]) for _ in cell.layers], []
    for x in xs.split(1):
        x = x.squeeze(0)
        for i, layer in enumerate(cell.layers):
            x = states[i] = layer(x, states[i])
        out += [x]
    return torch.stack(out), torch.stack(states)


@loop
def encoder_and_decoder(cell, xs):
    state, out = State(torch.zeros_like(xs[0]), torch.zeros_like(xs[0])), []
    for x in xs:
        state = State(*cell.lstm(x, state))
        out.append(state.h)
    for _ in range(xs.size(0) * 2):
        state = State(*cell.lstm(state.h, state))
        out.append(state.h)
    return torch.stack(out), state.c


@loop
def greedy_tokens(cell, xs):
    h, token = xs.sum(0), torch.zeros(xs.size(1), dtype=torch.int64)
    tokens = [token[:, None]]
    for _ in range(len(xs)):
        h = cell.step(cell.embed(token), h)
        token = cell.head(h).argmax(-1)
        tokens.append(token[:, None])
    return torch.cat(tokens, 1)


@loop
def lists_in_a_dict(cell, xs):
    v, record = torch.zeros_like(xs[0]), {"v": [], "spikes": []}
    for x in xs:
        v = 0.9 * v + x
        spikes = v > 1
        v = v.masked_fill(spikes, 0)
        record["v"].append(v)
        record["spikes"].append(spikes)
    return {name: torch.stack(values) for name, values in record.items()}


@loop
def mean_of_a_list(cell, xs):
    out = run(cell, xs, range(len(xs)))
    return sum(out) / len(out), out[0], out[-1]


@loop
def comprehension(cell, xs):
    h = torch.zeros_like(xs[0])
    return torch.stack([h := cell.step(x, h) for x in xs]) + torch.stack([cell.mix(x) for x in xs])


@loop
def history_in_the_list(cell, xs):
    hs = [torch.zeros_like(xs[0]), torch.ones_like(xs[0])]
    for x in xs:
        hs.append(cell.step(x, hs[-1]) - 0.5 * hs[-2])
    return torch.stack(hs[2:])


@loop
def buffer_with_a_lag(cell, xs):
    out = xs.new_zeros(xs.size(1), len(xs) + 1, WIDTH)
    for t in range(len(xs)):
        out[:, t + 1] = cell.step(xs[t], out[:, t])
    return out


@loop
def from_the_second_step(cell, xs):
    out = xs.clone()
    for t in range(1, xs.shape[0]):
        out[t] = cell.step(xs[t] - xs[t - 1], out[t - 1])
    return out


@loop
def filled_backwards(cell, xs):
    out, total = torch.zeros_like(xs), 0
    for t in reversed(range(len(xs))):
        total = xs[t] + 0.9 * total
        out[t] = total
    return out


@loop
def growing_tensor(cell, xs):
    out = xs[:1]
    for x in xs:
        out = torch.cat([out, cell.step(x, out[-1])[None]])
    return out


@loop
def attends_to_its_list(cell, xs):
    keys = [torch.ones_like(xs[0])]
    for x in xs:
        past = torch.stack(keys, 1)
        weights = torch.softmax(torch.einsum("btw,bw->bt", past, x), 1)
        keys.append(cell.step(x, (weights[..., None] * past).sum(1)))
    return torch.stack(keys)


@loop
def python_numbers(cell, xs):
    h, time, rate, out = torch.zeros_like(xs[0]), 0.0, 1.0, []
    for t in range(len(xs)):
        drive = math.sin(time) + t * cell.dt + max(0, 1 - t / 4) + 0.9**t + t / len(xs)
        h = h + rate * cell.step(xs[t] * drive, h)
        time += cell.dt
        rate *= 0.9
        out.append(h)
    return torch.stack(out) * time


@loop
def branches_on_the_step(cell, xs):
    h, out, steps = torch.zeros_like(xs[0]), [], len(xs)
    for t in range(steps):
        h = cell.step(xs[t], h)
        if t % 3 == 2:
            h = h.detach() * 0.5
        if t < steps - 1:
            h = h + xs[t + 1]
        elif t > 8:
            h = -h
        out.append(h if t > 1 else 2 * h)
    return torch.stack(out)


@loop
def keeps_some_steps(cell, xs):
    h, out, every = torch.zeros_like(xs[0]), [], torch.zeros_like(xs)
    for t, x in enumerate(xs):
        h = cell.step(x, h)
        if t % 2 == 0:
            out.append(h)
            every[t // 4] = h
    return torch.stack(out), every


@loop
def tables(cell, xs):
    h, gains = torch.zeros_like(xs[0]), [0.5, 1.5, -1.0]
    for t, x in zip(itertools.count(5), xs):
        h = cell.step(x * gains[t % 3], h) + cell.mix.weight[t % WIDTH]
    return h


@loop
def windows(cell, xs):
    padded, h = F.pad(xs, (0, 0, 0, 0, 2, 0)), torch.zeros_like(xs[0])
    for t in range(len(xs)):
        h = cell.step(padded[t : t + 3].mean(0), h)
    return h


@loop
def delay_line(cell, xs):
    ring = collections.deque([torch.zeros_like(xs[0])] * 3, maxlen=3)
    for x in xs:
        ring.append(cell.step(x, ring[0]))
    return torch.stack(list(ring))


@loop
def edits_in_place(cell, xs):
    v, out = torch.zeros_like(xs[0]), []
    alias = v
    for x in xs:
        v *= 0.5
        v[:, 1] += x[:, 0]
        out.append(v.clone())
    return torch.stack(out), alias


@loop
def edits_its_last_state(cell, xs):
    h, out = torch.zeros_like(xs[0]), []
    for x in xs:
        h = cell.step(x, h)
        out.append(h)
    h += 1
    return torch.stack(out)


@loop
def states_that_are_views(cell, xs):
    a = b = xs[0, :, :2]
    for x in xs:
        both = cell.step(x, torch.cat([a, b], 1))
        a, b = both.chunk(2, 1)
    both.mul_(2)
    return a, b


@loop
def uses_the_batch_size(cell, xs):
    batch, h = xs.size(1), torch.zeros_like(xs[0]).t()
    for x in xs:
        heads = x.view(batch, 2, -1).transpose(0, 1).reshape(x.size(0) * 2, -1)
        h = cell.step(heads.view(-1, WIDTH), h.t()).t() / len(x) + torch.ones(WIDTH, batch)
    return h


@loop
def no_sequence(cell, xs):
    h = xs.mean(0)
    for _ in range(len(xs)):
        h = cell.step(h, h)
    return h


@loop
def reduced(cell, xs):
    return functools.reduce(lambda h, x: cell.step(x, h), xs, torch.zeros_like(xs[0]))


@loop
def functional_scan(cell, xs):
    def step(carry, x):
        h = cell.step(x["in"], carry)
        return h, (h, {"twice": 2 * h}, None)

    last, (hs, more, _) = loopfuse.scan(step, torch.zeros_like(xs[0]), {"in": xs}, reverse=True)
    return last, hs, more["twice"]


@loop
def numbers_from_the_length(cell, xs):
    h, dt, time = torch.zeros_like(xs[0]), 1.0 / float(len(xs)), 0.0
    for x in xs:
        h = h + dt * cell.step(x, h)
        time += 0.25
    return h.float().sum().sign() / time if isinstance(len(xs), int) else h, h


@loop
def assigns_numbers(cell, xs):
    v, counts = torch.zeros_like(xs[0]), []
    for x in xs:
        v = 0.9 * v + x
        counts.append((v > 1).int())
        v[v > 1] = 0
        v[:, 0] = 0.5
    return v, sum(counts)


@loop
def edits_the_state_that_it_drops(cell, xs):
    first = h = xs[0] * 1
    for x in xs:
        h += x
        h = torch.tanh(h)
    return first, h


@loop
def guarded_indices(cell, xs):
    out, ramp = xs.clone(), [0.1, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95]
    for t in range(len(xs)):
        x = xs[t]
        if t < len(ramp):
            x = x * ramp[t]
        if t < len(xs) - 1:
            out[t + 1] = cell.step(x, out[t])
    return out


@loop
def lists_taken_apart(cell, xs):
    state = torch.zeros_like(xs[0]), torch.zeros_like(xs[0])
    states = [state]
    for x in [xs[t] * 2 for t in range(len(xs))]:
        states.append(state := cell.lstm(x, state))
    states.pop(0)
    hs, cs = zip(*states)
    return torch.stack(hs), torch.stack(cs), torch.stack([h + c for h, c in zip(hs, cs)])
