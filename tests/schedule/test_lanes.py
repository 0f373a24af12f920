"""Rows that share vectors, at batches that leave lanes idle."""

import pytest
import torch

import loopfuse
from oracle import assert_fuses, randn


@pytest.fixture(autouse=True)
def always_lanes(monkeypatch):
    monkeypatch.setenv("LOOPFUSE_TEST_SKIP", "gains_from_lanes")


def assert_has_lanes(loop, *args, **options):
    assert_fuses(loop, *args, calls=1, **options)
    report = loopfuse.explain(loopfuse.compile(loop, strict=True), *args).loops[0]
    assert "frame.lanes" in report.backward_source.partition("// The loop.")[2]


def mixing(xs, weight, gain):
    h, outputs = xs[0], []
    for x in xs:
        first, *_ = h.unbind(1)
        h = torch.tanh(gain * (h @ weight) + x) - 0.1 * first[:, None] * h.amax(1, keepdim=True)
        outputs.append(h)
    return torch.stack(outputs, 1), h


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize("batch", [2, 16, 1031])
def test_any_batch(batch, memory):
    assert_has_lanes(mixing, randn(9, batch, 3), randn(3, 3), randn(3), memory=memory)


def test_factorisations_pivot_by_row():
    def filtering(xs, mix):
        state, scores = xs[0], []
        for x in xs:
            root = torch.linalg.cholesky(state @ state.mT + torch.eye(3))
            state = torch.cholesky_solve(x, root) + torch.linalg.solve(x + mix, root) / 50
            scores.append(torch.linalg.det(x + mix) + torch.linalg.inv(x + mix).sum((1, 2)))
        return state, torch.stack(scores)

    assert_has_lanes(filtering, randn(5, 19, 3, 3), randn(3, 3))


def test_shared_and_own_indices():
    def circuit(drives, weight, table, pre, post, tokens):
        v = drives[0]
        for drive, token in zip(drives, tokens, strict=True):
            v = drive.index_add(1, post, v.tanh()[:, pre] * weight) + table[token]
        return v

    pre, post = torch.randint(5, (2, 40))
    tokens = torch.randint(7, (12, 11))
    for targets in (post, post.sort().values):
        assert_has_lanes(circuit, randn(12, 11, 5), randn(40), randn(7, 5), pre, targets, tokens)


class Offset(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1


def test_idle_lanes_add_nothing_to_a_shared_gradient():
    def loop(xs, gain):
        h = xs[0]
        for x in xs:
            h = Offset.apply(gain * h).tanh() + x
        return h

    assert_has_lanes(loop, randn(8, 5, 2), randn(2))


def test_a_history_and_rows_on_a_later_axis():
    def loop(xs, gain):
        history = xs[:1]
        for x in xs[1:]:
            scores = (history * x * gain).sum(2, keepdim=True).softmax(0)
            history = torch.cat([history, ((scores * history).sum(0) + x).tanh()[None]])
        return history

    assert_has_lanes(loop, randn(12, 5, 2), randn(2))


def test_a_singular_matrix_in_one_row_raises():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.linalg.solve(x, h).tanh()
        return h

    xs = randn(40, 11, 2, 2, grad=False)
    xs[30, 10] = 0
    with pytest.raises(torch.linalg.LinAlgError):
        loopfuse.compile(loop, strict=True)(xs)
