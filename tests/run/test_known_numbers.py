"""A launch may reuse the numbers of an earlier one, but only if they follow from the same."""

import torch

import loopfuse
from oracle import assert_same, randn


def loop(xs, start, rate, table):
    h, outputs = xs[0], []
    for t in range(start, start + 30):
        if t >= 45:
            break
        h = torch.tanh(h * (rate * t) + xs[t] * table[t % 3])
        outputs.append(h / (rate * t))
    return torch.stack(outputs)


def test_other_numbers_at_the_same_length():
    compiled, xs, table = loopfuse.compile(loop, strict=True), randn(60, 3), [1.0, 2.0, 3.0]
    for start, rate in [(1, 0.0)] * 4 + [(1, -0.0), (1, 0.1), (2, 0.0), (20, 0.1), (1, 0.0)]:
        table[1] += 1
        with torch.no_grad():
            assert_same(compiled(xs, start, rate, table), loop(xs, start, rate, table))
