"""Random loops whose sizes change: with the step, as histories and live rows do, and between calls.

`python tests/fuzz/test_size_fuzz.py FIRST LAST` runs other seeds.
"""

import contextlib
import io
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import loopfuse
from loopfuse._driver.policy import Policy
from oracle import assert_same, fallbacks, outcome, randn

WIDTH = 4
FRAME = """
import random
import torch
import torch.nn.functional as F

def attend(query, keys):
    return ((keys @ query[..., None]).softmax(1) * keys).sum(1)

def scores(query, keys):
    return (keys + query[:, None]).tanh().square().sum(-1).softmax(-1)[:, None]

def run(xs, source, w, lengths, rate):
    random.seed(0)
    torch.manual_seed(0)
    source, w = source / 2, w / 3  # a chaotic loop would amplify its rounding
    h, level, loss, kept = source.mean(1), torch.zeros(()), w.sum(), []
    past, path, marks = [h], h[:, None], torch.zeros_like(source[..., 0])
    out, ring = torch.cat([xs[:1], xs]), torch.cat([xs, xs])[:35] * 1
    ends = lengths.tolist()
    for t, x in enumerate(xs):
        level, active = level + 1, lengths > t
        alive = sum(t < length for length in ends)
        {body}
    return h, loss, kept, past, path, marks, out, ring, t, random.random(), torch.rand(1)
"""
# What a step may read of each store, and how it adds to it.
STORES = [
    (
        "past.append({})",
        "attend(h, torch.stack(past, 1))",
        "torch.stack(past).mean(0)",
        "torch.stack(past[-6:]).sum(0) / 6",
        "past[t // 2]",
        "past[max(t - 34, 0)]",
    ),
    (
        "path = torch.cat([path, ({})[:, None]], 1)",
        "attend(x, path)",
        "path[:, -5:].mean(1)",
        "F.conv1d(path.mT, path.new_ones(4, 4, 3) / 9, padding=1).mean(-1)",
        "path.flip(1)[:, 0] + path[:, 0]",
        "path.sum(1) / path.size(1) ** 0.5",
        "F.scaled_dot_product_attention(h[:, None], path, path)[:, 0]",
    ),
    (
        "out[t + 1] = {}",
        "out[: t + 1].mean(0)",
        "out[max(t - 3, 0) : t + 1].sum(0)",
        "out[t // 3] * 1",
        "attend(h, out[: t + 1].transpose(0, 1).clone())",
    ),
    ("ring[t % len(ring)] = {}", "ring[(t - 33) % len(ring)] * 1", "ring[(t - 2) % len(ring)] * 1"),
]
READS = [
    "h",
    "h @ w",
    "attend(h, source)",
    "attend(h, (source + h[:, None]).tanh())",
    "source[:, -1] * source[:, 0]",
    "(source * h[:, None]).amax(1)",
    "(source - h[:, None]).var(1, correction=0)",
    "(marks[..., None] * source).sum(1) / source.size(1)",
    "source[:, -2:].sum(1) + source[:, ::2].mean(1)",
    "source[:, t % source.size(1)]",
    "F.conv1d(scores(h, source), w[:, None, :3], padding=2).tanh().mean(-1)",
    "F.conv1d(scores(h, source), w[:, None], padding=3, dilation=2).amax(-1)",
    "F.conv1d(scores(h, source), w[:, None, :3], padding=1, stride=2).sum(-1)",
    "(F.avg_pool1d(scores(h, source), 3, 1, 1).roll(2, -1) @ source)[:, 0]",
    "(F.pad(scores(h, source), (2, 1), mode='replicate')[..., 1:-2] @ source)[:, 0]",
    "(torch.cat([h[:, None, :1], scores(h, source)], -1).softmax(-1)[..., 1:] @ source)[:, 0]",
    "xs[: t + 1].mean(0)",
    "xs[t:].logsumexp(0)",
    "h - h.mean(0)",
    "F.leaky_relu(h, rate)",
    "F.dropout(h, rate)",
    "h.clamp(-rate, 2 * rate)",
    "(h * h + 1).pow(rate)",
]
ON_LIVE_ROWS = [
    "h = h.clone(); h[active] = (h[active] @ w + x[active]).tanh()",
    "h = torch.cat([(h[:alive] @ w + x[:alive]).tanh(), h[alive:]])",
    "h = h.clone(); h[:alive] = (h[:alive] - x[:alive]).sin()",
    "loss = loss + h[active].square().sum()",
    "loss = loss + h[h[:, 0] > 0].sum()",
    "loss = loss + h[: max(alive, 1)].mean()",
]


def source(seed):
    generator = random.Random(seed)
    choose = generator.choice
    stores = generator.sample(STORES, choose([0, 1, 1, 2]))
    reads = [*generator.sample(READS, 3), *(choose(store[1:]) for store in stores * 2)]

    def value():
        return f"({choose(reads)} + {choose([*reads, 'x', 'x'])}).tanh()"

    def statement():
        return choose(
            [
                f"h = {value()}",
                f"kept.append({value()})",
                choose(ON_LIVE_ROWS),
                choose(ON_LIVE_ROWS),
                "marks = 0.5 * marks + (source @ h[..., None])[..., 0].softmax(1)",
                choose(
                    [f"print(t, round(({value()}).sum().item(), 6))", "h = h * random.random()"]
                ),
                f"if level >= {choose([1, 20, 'len(xs)'])}: break",
                f"if {choose(['t % 3 == 0', '(x + h).sum() > 0'])}: h = {value()}",
            ]
        )

    body = [f"h = {value()}", *(statement() for _ in range(choose([0, 1, 2])))]
    body += [store[0].format(choose(["h", value()])) for store in stores]
    generator.shuffle(body)
    return FRAME.format(body="\n        ".join(body))


def arguments(generator):
    steps, batch = generator.choice([24, 40, 45]), generator.choice([1, 3, 3, 4, 5])
    lengths = sorted((generator.randint(1, steps) for _ in range(batch - 1)), reverse=True)
    return (
        randn(steps, batch, WIDTH),
        randn(batch, generator.choice([1, 2, 3, 4, 7, 12, 53, 60]), WIDTH),
        randn(WIDTH, WIDTH),
        torch.tensor([steps, *lengths]),
        generator.choice([0.5, generator.random(), generator.random()]),
    )


def check(seed, folder, calls=3):
    """Returns whether most steps fused."""
    path, namespace = folder / f"sizes{seed}.py", {}
    path.write_text(source(seed))
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    generator, compiled = random.Random(seed), loopfuse.compile(namespace["run"])

    def observe(run, args):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return outcome(run, args), printed.getvalue()

    before = loopfuse.stats()
    with fallbacks() as messages, mock.patch.object(Policy, "wants_launch", return_value=True):
        for call in range(calls):
            torch.manual_seed(seed * calls + call)
            args = arguments(generator)
            assert_same(observe(compiled, args), observe(namespace["run"], args))
    assert "internal error" not in str(messages), messages
    after = loopfuse.stats()
    return after.fused_steps - before.fused_steps > after.eager_steps - before.eager_steps


@pytest.mark.parametrize("first", range(0, 6, 3))
def test_random_loops_equal_eager(first, tmp_path):
    fused = [check(seed, tmp_path) for seed in range(first, first + 3)]
    assert sum(fused) >= 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*map(int, sys.argv[1:])):
            print(seed, "fused" if check(seed, Path(folder)) else "ran in PyTorch")
