"""Work whose results a step does not use is skipped, and its stale arrays reach no result."""

import pytest
import torch

import loopfuse
from loop_cases import cases, shrinking
from oracle import assert_fuses, randn


def loop_reads_out_rarely(xs, w, lengths):
    h, scores = xs[0], []
    for t, x in enumerate(xs):
        h = torch.tanh(h * 0.5 + x)
        if t % 5 == 3:
            scores.append((h @ w).logsumexp(1))
    return h, scores


def loop_logs_a_number_rarely(xs, w, lengths):
    h, log = xs[0], []
    for t, x in enumerate(xs):
        h = torch.tanh(h * 0.5 + x)
        if t % 5 != 3:
            continue
        log.append((h @ w).square().mean().item())
    return h, torch.tensor(log)


def loop_takes_one_of_two_products(xs, w, lengths):
    h = xs[0]
    for t, x in enumerate(xs):
        if t % 3:
            h = torch.tanh(h @ w + x)
        else:
            h = h.gather(1, (h @ w.T).argsort(1)) / 2
    return h


def loop_branches_on_its_state(xs, w, lengths):
    h = xs[0]
    for x in xs:
        h = h * 0.5 + x
        if h.sum() > 0:
            h = torch.tanh(h @ w)
    return h


def loop_freezes_rows_that_have_ended(xs, w, lengths):
    h = xs[0]
    for x, is_live in zip(xs, torch.arange(len(xs))[:, None] < lengths, strict=True):
        h = torch.where(is_live[:, None], torch.tanh(h @ w + x @ w.T), h)
    return h


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_it_is_right_and_skips(loop):
    torch.manual_seed(0)
    args = (
        randn(60, 11, 32),
        (randn(32, 32) / 6).detach().requires_grad_(),
        torch.linspace(60, 3, 11).long(),
    )
    assert_fuses(loop, *args, eager_steps=12)
    with torch.no_grad():
        torch.testing.assert_close(loopfuse.compile(loop, strict=True)(*args), loop(*args))
        source = loopfuse.explain(loop, *args).loops[0].source
    assert "lf::run_where" in source.partition("// The loop.")[2]


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize(("threads", "rows"), [(2, 11), (3, 100), (2, 101)])
def test_threads_take_the_rows_of_a_shrinking_batch_in_turn(threads, rows, memory):
    w = (randn(48, 48) / 8).detach().requires_grad_()
    xs = randn(rows, 90, 48).transpose(0, 1).detach().requires_grad_()
    sizes, before = torch.linspace(rows, 2, 90).long().tolist(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_fuses(shrinking, xs, w, sizes, eager_steps=12, memory=memory)
    finally:
        torch.set_num_threads(before)
