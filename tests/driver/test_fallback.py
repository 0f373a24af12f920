"""What the user is told when a loop is not fused, or is wrong."""

import inspect
import os
import traceback
import warnings

import pytest
import torch
from torch import nn

import loopfuse
from oracle import assert_same, fusing, randn
from small_models import by_strides, line_of


def growing(xs):
    history = xs[0]
    for x in xs:
        history = torch.cat([x * history.mean(), history], dim=1)
    return history


def writing(xs):
    h = xs[0]
    for x in xs:
        h = h.tanh() + x
        os.write(1, b"step\n")
    return h


def from_a_generator(xs):
    h = xs[0]
    for x in (2 * row for row in xs):
        h = h.tanh() + x
    return h


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        (growing, "for x", "`history` changes from"),
        (writing, "os.write(", "write`"),
        (by_strides, ".as_strided(", "as_strided"),
        (from_a_generator, "for x", "generator"),
    ],
)
def test_warns_once_with_the_line_and_the_cause(function, line, cause):
    xs, compiled = randn(20, 2, 3), loopfuse.compile(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(compiled(xs), function(xs))
    (warning,) = caught
    assert warning.category is loopfuse.FallbackWarning
    assert (warning.filename, warning.lineno) == (
        inspect.getfile(function),
        line_of(function, "for x"),
    )
    assert f"{inspect.getfile(function)}:{line_of(function, line)}" in str(warning.message)
    assert cause in str(warning.message)
    with pytest.raises(loopfuse.CaptureError, match=cause):
        loopfuse.compile(function, strict=True)(xs)


@pytest.mark.parametrize("steps", [4, 5, 9])
def test_strict_raises_for_short_time_loops_too(steps):
    with pytest.raises(loopfuse.CaptureError):
        loopfuse.compile(by_strides, strict=True)(randn(steps, 2, 3))


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
def test_effects_happen_once_per_step_and_are_counted(capfd):
    before = loopfuse.stats()
    loopfuse.compile(writing)(randn(20, 2, 3))
    assert capfd.readouterr().out == "step\n" * 20
    assert loopfuse.stats().eager_steps == before.eager_steps + 20
    assert loopfuse.stats().fused_steps == before.fused_steps


def test_loops_over_layers_and_gates_are_no_time_loops():
    layers = nn.ModuleList(nn.Linear(3, 3).double() for _ in range(6))

    def deep(x):
        for i in range(len(layers)):
            x = layers[i](x)
        for layer in list(layers):
            x = layer(x)
        for name in ("0", "1", "2", "3"):
            x = getattr(layers, name)(x)
        return x

    x, before = randn(2, 3), loopfuse.stats()
    assert_same(loopfuse.compile(deep, strict=True)(x), deep(x))
    assert loopfuse.stats() == before


def wrong_shape(xs):
    h = xs[0]
    for x in xs:
        h = h @ x
    return h


def past_the_end(xs):
    h = xs[0]
    for t in range(len(xs) + 1):
        h = h.tanh() + xs[t]
    return h


def bad_token(xs):
    h, tokens = xs[0], torch.arange(len(xs) * 2).view(-1, 2)
    for token in tokens:
        h = h.tanh() + nn.functional.embedding(token, xs[:, 0])
    return h


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("function", "line"), [(wrong_shape, "@"), (past_the_end, "xs[t]"), (bad_token, "embed")]
)
def test_a_mistake_raises_what_eager_raises_at_the_same_line(function, line, strict):
    xs = randn(40, 2, 3)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(xs)
    with pytest.raises(eager.type) as ours:
        loopfuse.compile(function, strict=strict)(xs)
    assert str(ours.value) == str(eager.value)
    frames = [frame for frame in traceback.extract_tb(ours.tb) if frame.name == function.__name__]
    assert frames[-1].lineno == line_of(function, line)


def test_without_a_compiler_the_warning_says_how_to_get_one(monkeypatch, lose_the_compiler):
    def uncached(xs):
        h = xs[0]
        for x in xs:
            h = (h + x).sin() * 0.5
        return h

    lose_the_compiler()
    xs = randn(40, 2, 3)
    with pytest.warns(loopfuse.FallbackWarning, match="Install g\\+\\+"):
        assert_same(loopfuse.compile(uncached)(xs), uncached(xs))
    monkeypatch.undo()
    with fusing(40):
        loopfuse.compile(uncached)(xs)


def test_source_that_is_missing_is_reported():
    scope = {}
    exec("def hidden(xs):\n    for x in xs:\n        xs = xs + x\n    return xs", scope)
    with pytest.warns(loopfuse.FallbackWarning, match="source text"):
        loopfuse.compile(scope["hidden"])(randn(9, 2))


def test_source_that_changed_on_disk_is_not_believed(tmp_path):
    path = tmp_path / "model.py"
    text = "def run(xs):\n    h = xs[0]\n    for x in xs:\n        h = h * 0.5 + x\n    return h\n"
    scope, xs = {}, randn(30, 2)
    exec(compile(text, str(path), "exec"), scope)
    path.write_text(text.replace("0.5", "0.7"))
    with pytest.warns(loopfuse.FallbackWarning, match="has changed"):
        assert_same(loopfuse.compile(scope["run"])(xs), scope["run"](xs))


def test_a_backward_that_does_not_build_is_reported(lose_the_compiler):
    def uncached(xs):
        h = xs[0]
        for x in xs:
            h = (h + x).cos() * 0.5
        return h

    xs, compiled = randn(40, 2, 5), loopfuse.compile(uncached, strict=True)
    loss, before = compiled(xs).sum(), loopfuse.stats()
    lose_the_compiler()
    with pytest.warns(loopfuse.FallbackWarning, match="its backward runs in PyTorch"):
        assert_same(torch.autograd.grad(loss, xs), torch.autograd.grad(uncached(xs).sum(), xs))
    assert loopfuse.stats().eager_steps == before.eager_steps + 40
    (loop,) = loopfuse.explain(compiled, xs).loops
    assert not loop.fused
    assert "its backward runs in PyTorch" in loop.reason


def test_disable(monkeypatch):
    monkeypatch.setenv("LOOPFUSE_DISABLE", "1")
    before = loopfuse.stats()
    loopfuse.compile(by_strides, strict=True)(randn(20, 2, 3))
    assert loopfuse.stats() == before


def test_bad_arguments():
    with pytest.raises(TypeError, match="module or a function"):
        loopfuse.compile(3)
    with pytest.raises(ValueError, match="memory"):
        loopfuse.compile(by_strides, memory="tiny")


@pytest.mark.filterwarnings("error")
def test_a_different_first_step_of_a_loop_too_short_to_gain_gives_no_warning():
    def total(xs):
        running = 0
        for x in xs:
            running = running + x
        return running

    xs = torch.arange(15.0).view(5, 3)
    assert torch.equal(loopfuse.compile(total)(xs), xs.sum(0))
