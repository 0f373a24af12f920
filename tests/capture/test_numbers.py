"""Numbers that leave tensors for Python, and come back: as an index, in a list, or a step later."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import loopfuse
from loop_cases import cases, cell, check_loop, check_trap, falls_back, fuses
from oracle import randn


def loop_jacobian_written_out(xs, h, w):
    state = h[0, :2]
    for x in xs:
        jacobian = torch.tensor([[1, state[0] / 3], [state[1].cos(), 0.5]], dtype=h.dtype)
        state = (jacobian @ state).tanh() + x[0, :2]
    return state


def loop_tensor_classes_of_lists(xs, h, w):
    outputs = []
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        picked = torch.LongTensor([h[0].argmax(), t, 3])
        outputs.append((torch.Tensor([h[0, 0], h[1, 1].item()]), picked, x.new_tensor((t / 2, t))))
    return h, [torch.stack(column) for column in zip(*outputs)]


def loop_index_from_item(xs, h, w):
    for x in xs:
        best = h.sum(0).argmax().item()
        h = cell(x, h, w) + w[best] + w[:, best - 4] + x[1, (best * 3) % 5]
    return h


def loop_write_at_an_index_from_item(xs, h, w):
    visits = torch.zeros(5, dtype=h.dtype)
    for x in xs:
        h = cell(x, h, w) + visits / 9
        visits[int(h[0].argmin())] += 1
    return h, visits


def loop_token_that_is_carried(xs, h, w):
    token, tokens = 0, []
    for x in xs:
        h = cell(x, h, w) + F.embedding(torch.LongTensor([token]), w)
        token = h[0].topk(1)[1].item()
        tokens.append(token)
    return h, tokens, token


def loop_backtrace(xs, h, w):
    pointers, best = (xs[:, 0, :, None] + w).argmax(1), 2
    path = [best]
    for row in reversed(pointers):
        best = int(row[best])
        path.append(best)
    return path


def loop_float_that_is_carried(xs, h, w):
    level = 0.5
    for x in xs:
        h = cell(x * level, h, w)
        level = max(0.9 * level + h.abs().mean().item() / 4, 0.6)
    return h, round(level, 9)


def loop_math_on_the_state(xs, h, w):
    for x in xs:
        size = h.norm().item()
        h = cell(x, h, w) * math.exp(-math.sqrt(size) / 5) + math.atan2(size, 2.0) % 0.3
        h = h + xs[min(math.floor(size * 4), 20), 0] * math.log(size + 1)
    return h


def loop_over_a_batch_that_a_tensor_counts(xs, h, w):
    lengths, out = torch.tensor([24, 17, 5]), torch.zeros_like(xs)
    for t in range(len(xs)):
        alive = (lengths > t).sum()
        out[t, :alive] = h = cell(xs[t, :alive], h[:alive], w)
    return out


def loop_over_a_batch_that_python_counts(xs, h, w):
    lengths, out = torch.tensor([24, 17, 5]), torch.zeros_like(xs)
    for t in range(max(lengths)):
        alive = sum([length > t for length in lengths])
        out[t, :alive] = h = cell(xs[t, :alive], h[:alive], w)
    return out


def loop_that_fills_arrays(xs, h, w):
    trace, losses = np.zeros((3, 5, len(xs))), np.zeros(len(xs), dtype=np.float32)
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        trace[:, :, t] = (2 * h).detach().numpy()
        if t % 2:
            losses[t - 1 : t + 1] = h.sum().item() / trace.shape[0]
    return h, torch.tensor(trace), torch.tensor(losses)


def loop_with_an_assertion_about_no_entries(xs, h, w):
    for x in xs:
        h = cell(x, h, w)
        assert torch.sum(h[x > 10] != 0) == 0
    return h


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(2)
def test_fuses(loop):
    check_loop(loop)


@falls_back
def trap_array_is_read_back(xs, h):
    trace = np.zeros(41)
    for t, x in enumerate(xs):
        h = (h + x + trace[t]).tanh()
        trace[t + 1] = h.sum().item()
    return h


@falls_back
def trap_array_is_read_through_a_view(xs, h):
    trace = np.zeros(41)
    later = trace[1:]
    for t, x in enumerate(xs):
        h = (h + x + trace[t]).tanh()
        later[t] = h.sum().item()
    return h


@falls_back
def trap_array_is_read_through_a_tensor(xs, h):
    trace = np.zeros(4)
    shared = torch.from_numpy(trace)
    for t, x in enumerate(xs):
        h = (h + x + shared).tanh()
        trace[t % 4] = h.sum().item()
    return h


@falls_back
def trap_array_is_what_the_loop_runs_over(xs, h):
    gains = np.ones(40)
    for t, gain in enumerate(gains):
        h = (h * gain + xs[t]).tanh()
        gains[(t + 1) % 40] = h.mean().item()
    return h


@fuses
def trap_array_is_not_written_past_an_exit(xs, h):
    trace = np.zeros(40)
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        trace[t] = h.sum().item()
        if h.abs().sum() * (t == 30) > 0:
            break
    return h, torch.tensor(trace)


@falls_back
def trap_lengths_change(xs, h):
    lengths, out = torch.tensor([40, 30, 20]), torch.zeros_like(xs)
    for t in range(20):
        alive = (lengths > t).sum()
        out[t, :alive] = h = (xs[t, :alive] + h[:alive]).tanh()
        lengths -= 1
    return out


@fuses
def trap_element_at_a_late_index_is_kept(xs, h):
    table, kept = xs[0].detach().clone(), []
    for x in xs:
        h = (h + x).tanh()
        kept.append(table[h.sum(1).argmax().item()] + 0)
    table.zero_()
    return h, kept


@falls_back
def trap_element_at_a_late_index_is_edited(xs, h):
    table = xs[0].detach().clone()
    for x in xs:
        h = (h + x + table).tanh()
        row = table[h.sum(1).argmax().item()]
        row.mul_(0.5)
    return h, table


@falls_back
def trap_view_at_a_late_index_outlives_the_loop(xs, h):
    table, kept = xs[0].detach().clone(), []
    for x in xs:
        h = (h + x).tanh()
        kept.append(table[h.sum(1).argmax().item()])
    table.zero_()
    return h, kept


@falls_back
def trap_view_at_a_tensors_index_outlives_the_loop(xs, h):
    table, kept = xs[0].detach().clone(), []
    for x in xs:
        h = (h + x).tanh()
        kept.append(table[h.sum(1).argmax()])
    table.zero_()
    return h, kept


@fuses
def trap_carried_integer_outgrows_a_tensor(xs, h):
    code = 1
    for x in xs:
        h = (h + x + xs[code % 7]).tanh()
        code = code * 5 + int(h.argmax())
    return h, code


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)


def late_error(xs, h, fails):
    for x in xs:
        h = (h + x).tanh()
        h = h + fails(x[0, 0].item(), xs)
    return h


@pytest.mark.parametrize(
    ("fails", "error"),
    [
        (lambda first, xs: math.sqrt(50 - first), ValueError),
        (lambda first, xs: xs[int(first)], IndexError),
        (lambda first, xs: 7 // (100 - round(first)), ZeroDivisionError),
    ],
)
@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
def test_a_late_number_raises_what_eager_raises(fails, error):
    xs = randn(40, 3, 4, grad=False)
    xs[25, 0, 0] = 100
    with pytest.raises(error):
        loopfuse.compile(late_error)(xs, xs[0], fails)


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
def test_an_assertion_about_selected_entries_fails():
    xs = randn(40, 3, 5, grad=False)
    xs[25, 0, 0] = 100
    with pytest.raises(AssertionError):
        loopfuse.compile(loop_with_an_assertion_about_no_entries)(xs, xs[0], torch.eye(5).double())
