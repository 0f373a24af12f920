"""Steps at and past the limits on size and nesting, and names that are meant to do harm."""

import textwrap

import pytest

import loopfuse
from loopfuse._capture.interpreter import syntax
from loopfuse._capture.planning.buffer_plan import LONGEST_LAG
from loopfuse._capture.tracing.recorder import MAX_CALLS
from loopfuse._capture.tracing.world import LONGEST_QUEUE
from oracle import assert_fuses, assert_same, randn

FRAME = """
import torch

def descend(h, depth):
    return descend(h, depth - 1) if depth else h.tanh()

def run(xs):
    h, count = xs[0] * 1, 1
    ys = [h * i for i in range({elements})]
    for x in xs:
{body}
    return h
"""


def loop_with(body, path, elements=0):
    path.write_text(FRAME.format(body=textwrap.indent(body, " " * 8), elements=elements), "utf-8")
    namespace = {}
    exec(compile(path.read_text("utf-8"), str(path), "exec"), namespace)
    return namespace["run"]


def lagged(steps):
    return f"h = ys[-{steps}] * 0.5 + x\nys.append(h)"


QUEUE = "h = ys.pop(0) * 0.5 + x\nys.append(h)"
PAST = {
    "operations": ("h = h.sin()\n" * (MAX_CALLS + 1), f"more than {MAX_CALLS} operations"),
    "queue": ("h = ys.pop() * 0.5 + x\nys.insert(0, h)", f"over {LONGEST_QUEUE} elements"),
    "recursion": ("h = descend(h + x, 500)", "nested too deeply"),
    "expression": ("h = h" + " + x" * 600, "nested too deeply"),
    "counter": ("count = count * 3 % 7\n" * 600 + "h = h + x * count", "nested too deeply"),
}


@pytest.mark.parametrize(("body", "cause"), PAST.values(), ids=PAST)
def test_past_a_limit_the_warning_says_which(tmp_path, body, cause):
    run, xs = loop_with(body, tmp_path / "model.py", LONGEST_QUEUE + 1), randn(40, 2, grad=False)
    with pytest.warns(loopfuse.FallbackWarning, match=cause):
        assert_same(loopfuse.compile(run)(xs), run(xs))


def test_too_many_statements(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax, "MAX_STATEMENTS", 100)
    run = loop_with("pass\n" * 100 + "h = h + x", tmp_path / "model.py")
    with pytest.raises(loopfuse.CaptureError, match="more than 100 statements"):
        loopfuse.compile(run, strict=True)(randn(40, 2))


NORM = "h = torch.layer_norm(h + x, [8])\n"


@pytest.mark.large
def test_too_much_generated_code(tmp_path):
    run = loop_with(NORM * (MAX_CALLS // 2), tmp_path / "model.py")
    with pytest.raises(loopfuse.CaptureError, match="MiB of source"):
        loopfuse.compile(run, strict=True)(randn(9, 3, 8))


WITHIN = {
    "operations": "h = torch.sin(h + x)\n" * (MAX_CALLS // 2),
    "norms": NORM * 250,
    "statements": "count = 2\n" * (syntax.MAX_STATEMENTS - 1) + "h = h / count + x",
    "lag": lagged(LONGEST_LAG),
    "queue": QUEUE,
    "recursion": "h = descend(h + x, 50)",
    "expression": "h = h" + " + x" * 100,
}


@pytest.mark.large
@pytest.mark.parametrize("body", WITHIN.values(), ids=WITHIN)
def test_a_step_at_a_limit_fuses(tmp_path, body):
    run = loop_with(body, tmp_path / "model.py", LONGEST_QUEUE)
    assert_fuses(run, randn(70, 3, 8), calls=1)


def test_names_and_paths_cannot_change_generated_code(tmp_path):
    body = r"""
frame = int_ = lf = état = KEYED['"; #error */\n{} \0 \udc80 \\'] * 0.5 + x
h = frame.sin() + int_ * lf * état.cos() * 0.1 + h * 0.5
"""
    run = loop_with(body, tmp_path / '*\n#error "{0}" \\')
    run.__globals__["KEYED"] = {'"; #error */\n{} \0 \udc80 \\': randn(2, 3, grad=False)}
    assert_fuses(run, randn(9, 2, 3))
