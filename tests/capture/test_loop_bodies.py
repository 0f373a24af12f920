"""The Python and the operations inside a step. Every `loop_*` must fuse and equal eager."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

import loopfuse
from loop_cases import BATCH, STEPS, WIDTH, cases, cell, check_loop
from oracle import assert_fuses, randn
from workloads import SurrogateSpike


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


def loop_rows_interact(xs, h, w):
    for x in xs:
        h = cell(x, h - h.mean(0), w) + (h @ h.T).softmax(1) @ x
    return h


def loop_unknown_ops_off_the_recurrence(xs, h, w):
    ys = []
    for x in xs:
        h = cell(x.sinc(), h, torch.linalg.matrix_exp(w * 0.1))
        ys.append(torch.lgamma(h + 2))
    return torch.stack(ys)


def loop_unused_output_has_infinite_derivative(xs, h, w):
    log = []
    for x in xs:
        h = cell(x, h, w)
        log.append(h.relu().sqrt())
    return h, torch.stack(log).detach()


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


def loop_indexes_by_a_computed_tensor(xs, h, w):
    counts = torch.zeros(WIDTH, dtype=torch.float64)
    for x in xs:
        winner = h[0].argmax()
        counts[winner] += 1
        h = cell(x + w[winner] + x[:, winner, None], h, w)
    return h, counts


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


@torch.jit.script
def scripted_cell(x, h, w):
    return torch.tanh(x + h @ w) * torch.sigmoid(h)


def loop_scripted_cell(xs, h, w):
    for x in xs:
        h = scripted_cell(x, h, w)
    return h


def loop_match(xs, h, w):
    state, mode = (h, {"gains": [1, 2, 3]}), "gated"
    for x in xs:
        match mode, state:
            case "plain" | "linear", _:
                h = x
            case _, (None, _):
                h = -x
            case str(), (torch.Tensor() as first, {"gains": [gain, *rest]}) if gain > 0:
                h = cell(x * len(rest) + first, h, w)
    return h, gain


def loop_masks_scores_through_data(xs, h, w):
    padding = torch.eye(BATCH, WIDTH, dtype=torch.bool)
    for x in xs:
        scores = x + h @ w
        scores.data.masked_fill_(padding, -math.inf)
        h = scores.softmax(1)
    return h


def loop_in_an_old_style(xs, h, w):
    for x in xs:
        ones = Variable(torch.DoubleTensor(BATCH, WIDTH).fill_(1), requires_grad=False)
        if isinstance(h, Variable) and isinstance(x, torch.DoubleTensor):
            h = cell(x * ones, h, w) / np.prod(h.shape)
    return h


def loop_itertools_without_autocast(xs, h, w):
    for x in xs:
        with torch.autocast("cpu", enabled=False):
            for gain, term in itertools.product([1, 2], itertools.chain([x], [h])):
                h = h * 0.5 + gain * term * 0.1
    return h


def test_attention_layer_with_a_normalised_weight():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = nn.MultiheadAttention(4, 1)
            self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

        def forward(self, memory):
            h = memory[:1]
            for _ in range(12):
                h = self.attend(self.mix(h), memory, memory)[0]
            return h

    assert_fuses(Decoder().double(), randn(3, 2, 4))


def test_draws_come_from_the_given_generator():
    @loopfuse.compile(strict=True)
    def walk(generator):
        position = torch.zeros(2000)
        for _ in range(25):
            position = position + torch.randn(2000, generator=generator)
        return position

    shared, default = torch.Generator(), torch.get_rng_state()
    first, second = walk(shared.manual_seed(1)), walk(shared)
    assert torch.equal(walk(torch.Generator().manual_seed(1)), first)
    assert not torch.equal(second, first)
    assert torch.equal(torch.get_rng_state(), default)
    assert 4.5 < first.std() < 5.5


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(2)
def test_fuses(loop):
    check_loop(loop)
