"""Random loops that shuffle containers of state, report, draw and leave early.

Their tensor work is trivial. They test which object ends up where, and the order of effects.
`python tests/fuzz/test_python_fuzz.py FIRST LAST` runs other seeds.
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

STEPS = 45
FRAME = """
import random
import torch
from collections import namedtuple
from types import SimpleNamespace as Box

Pair = namedtuple("Pair", "a b")

def run(xs, a, b):
    random.seed(0)
    xs, a, b = (each * 1 if {tracks} else each.detach() * 1 for each in (xs, a, b))
    s, box, kept, level = {start}, Box(s=None), [], a.detach() * 0
    first = old = s
    h, slots, past = a + b, [None] * len(xs), [a * 2, b * 2]
    out, ring, path, count, total = torch.cat([xs[:3], xs]), xs[:3] * 1, xs[:2], 0, 0.0
    picked = list(map(lambda gain: Box(gain=gain), xs * 0.5))
    for t, x in enumerate(xs):
        level = level + 1
        {body}
    numbers = count, round(total, 6), t, random.random()
    return xs, s, old, first, box.s, kept, slots, past, out, ring, path, h, numbers
"""
# How to make a container of two members, and how to name each.
CONTAINERS = [
    ("({}, {})", "s[0]", "s[1]"),
    ("[{}, {}]", "s[0]", "s[1]"),
    ("dict(a={}, b={})", "s['a']", "s['b']"),
    ("Pair({}, {})", "s.a", "s.b"),
    ("Box(a={}, b={})", "s.a", "s.b"),
    ("([{}], dict(b={}))", "s[0][0]", "s[1]['b']"),
]


def source(seed):
    choose = random.Random(seed).choice
    make, first, second = choose(CONTAINERS)

    moving = "s[t % 2]" if first == "s[0]" else "past[-1 - t % 2]"
    edits = choose([False, False, True])  # in place, which needs gradients off

    def element():
        place = choose(["out[t + 2]", "out[t]", "out[count % 9]", "ring[t % 3]", "picked[t].gain"])
        views = [place, "path[-1]", "path[-2:][0]"] if edits else ["path[-1]"]
        if choose(range(8)) == 0:
            return choose(["path[-1 - t % 2]", moving])
        return choose([*views, f"{place} * 0.5", "out[t : t + 3].mean(0)", "x * (count % 3)"])

    def value():
        if choose(range(5)) == 0:
            return element()
        old = choose([first, second, "h"] * 2 + [second.replace("s", "old"), "past[-2]", "h[:]"])
        return choose(
            [old, old, "x", f"({old} + x).tanh()", f"(0.5 * {first} * {second} + x).sin()"]
        )

    def statement():
        thing = choose(["s", "s", "old", value(), f"(s, {value()})"])
        slot = choose(["out[t + 3]", "ring[(t + 1) % 3]"])
        is_mutable = not make.startswith(("({", "Pair"))
        return choose(
            [
                f"s = {make.format(value(), value())}",
                f"s = {make.format(value(), value())}",
                f"{choose([first, second]) if is_mutable else 'h'} = {value()}",
                f"h = {value()}",
                choose(["old = s", "old = s", "s, old = old, s"]),
                f"past.append({value()})",
                f"{choose([first, 'h'])}.mul_(0.5).add_(x)" if edits else "h = h.detach()",
                f"box.s = {thing}",
                f"kept.append({thing})",
                f"slots[t] = {thing}",
                f"print(t, round(({value()}).sum().item(), 6))",
                "h = h * random.random()",
                f"{slot} {choose(['=', '+='])} {value()} / 2",
                f"path = torch.cat([path, ({value()})[None]])",
                choose(["count += 1", f"total += ({value()}).sum().item()"]),
            ]
        )

    def guarded():
        end = choose([1, 20, STEPS])
        conditions = [
            "t % 3 == 0",
            "t > 20",
            "count % 2",
            "random.random() < 0.5",
            "(x + h).sum() > 0",
        ]
        plain = [statement()] * 6
        sometimes = f"if {choose(conditions)}: {choose([statement(), statement(), 'continue'])}"
        either = f"{sometimes}\n        else: {statement()}"
        return choose([*plain, sometimes, either, f"if level.max() >= {end}: break"])

    body = [guarded() for _ in range(choose([2, 3, 4, 5]))]
    body = "\n        ".join(body)
    return FRAME.format(start=make.format("a", "b"), body=body, tracks=not edits)


def laid_out(value, seen):
    """Plain data that also tells which mutable objects and tensors are one and the same."""
    if isinstance(value, tuple):
        return tuple(laid_out(part, seen) for part in value)
    if value is None or isinstance(value, int | float):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = f"object {len(seen)}"
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list):
        return [laid_out(part, seen) for part in value]
    members = value if isinstance(value, dict) else vars(value)
    return {key: laid_out(part, seen) for key, part in members.items()}


def check(seed, folder):
    """Returns whether any step fused."""
    path, namespace = folder / f"case{seed}.py", {}
    path.write_text(source(seed))
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    torch.manual_seed(seed)
    args = randn(STEPS, 3), randn(3), randn(3)

    def observe(run):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = outcome(lambda *args: laid_out(run(*args), {}), args)
        return result, printed.getvalue()

    expected, compiled = observe(namespace["run"]), loopfuse.compile(namespace["run"])
    before = loopfuse.stats().fused_steps
    with fallbacks() as messages, mock.patch.object(Policy, "wants_launch", return_value=True):
        for _ in range(2):
            assert_same(observe(compiled), expected)
    assert "internal error" not in str(messages), messages
    return loopfuse.stats().fused_steps > before


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.large) for n in (20, 40))]
)
def test_random_loops_equal_eager(first, tmp_path):
    fused = [check(seed, tmp_path) for seed in range(first, first + 20)]
    assert sum(fused) >= 10


def test_a_path_that_changes_right_after_the_first_step(tmp_path):
    check(260, tmp_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*map(int, sys.argv[1:])):
            print(seed, "fused" if check(seed, Path(folder)) else "ran in PyTorch")
