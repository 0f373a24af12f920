"""Loops that a kernel would slow down stay in PyTorch, and their like that gain still fuse."""

import pytest
import torch

import loopfuse
from loop_cases import shrinking
from oracle import assert_same, fallbacks, fate_when_right, fusing, randn


def fused_steps(compiled, *args):
    before = loopfuse.stats().fused_steps
    assert_same(compiled(*args), compiled.__wrapped__(*args))
    return loopfuse.stats().fused_steps - before


def with_table(table, slots, xs):
    table, states = table.clone(), []
    for slot, x in zip(slots, xs, strict=True):
        states.append(torch.tanh(table[slot] + x))
        table[slot] = states[-1]
    return torch.stack(states)


@pytest.mark.parametrize(("rows", "fuses"), [(50, True), (50_000, False)])
def test_a_few_writes_into_a_large_table(rows, fuses):
    args = randn(rows, 8), torch.arange(40)[:, None], randn(40, 1, 8)
    assert fate_when_right(with_table, *args) == {"fuses": fuses, "warns": not fuses}


def test_a_batch_that_is_nearly_all_ended_fuses_only_without_gradients():
    args = randn(60, 64, 256), randn(256, 256) / 32, [64, 9, 4, 3] + [2] * 56
    compiled = loopfuse.compile(shrinking)
    with fallbacks() as messages:
        assert fused_steps(compiled, *args) == 0
    assert "only a small part" in messages[0]
    with torch.no_grad():
        assert fused_steps(compiled, *args) > 50


def test_a_short_run_over_a_long_ring():
    def delayed(xs, ring):
        ring = ring.clone()
        for t, x in enumerate(xs):
            ring[t % len(ring)] = torch.tanh(x + ring[(t + 7) % len(ring)].clone())
        return ring

    compiled, ring = loopfuse.compile(delayed), randn(4000, 200)
    with torch.no_grad():
        assert fused_steps(compiled, randn(32, 200), ring) == 0
        assert fused_steps(compiled, randn(900, 200), ring) > 0


def until(x, w, stop):
    h, t = x, torch.zeros(())
    while t < stop:
        h, t = torch.tanh(h @ w + x), t + 1
    return h


def test_guesses_that_have_not_paid_are_left_out_until_the_loop_runs_longer():
    compiled, x, w = loopfuse.compile(until), randn(64, 128), randn(128, 128) / 30
    with torch.no_grad():
        assert fused_steps(compiled, x, w, torch.tensor(15.0)) > 0
        assert fused_steps(compiled, x, w, torch.tensor(15.0)) == 0
        assert fused_steps(compiled, x, w, torch.tensor(30.0)) == 0
        with fusing(200):
            compiled(x, w, torch.tensor(300.0))
