"""A bug in loopfuse is told apart from a limit of it, and from the user's own error."""

import pytest
import torch

import loopfuse
from loopfuse._capture import record
from loopfuse._capture.interpreter import operators
from oracle import assert_same, randn


def broken(*arguments, **keywords):
    raise TypeError("a slip of ours")


def fresh_loop():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x)
        return h

    loop.__code__ = loop.__code__.replace()  # plans are kept by code object
    return loop


def scanned(xs):
    return loopfuse.scan(lambda h, x: (torch.tanh(h + x), None), xs[0], xs)[0]


@pytest.mark.parametrize(("owner", "name"), [(operators, "binary"), (record, "make_plan")])
def test_a_bug_is_named_as_one_and_the_result_is_right(monkeypatch, internal_errors, owner, name):
    monkeypatch.setattr(owner, name, broken)
    loop, xs = fresh_loop(), randn(30, 2, 3)
    wording = r"(?s)internal error: .*a slip of ours, at loopfuse/_capture/.*py:\d+.*report"
    with pytest.warns(loopfuse.FallbackWarning, match=wording):
        assert_same(loopfuse.compile(loop)(xs), loop(xs))
    with pytest.raises(loopfuse.CaptureError, match=wording):
        loopfuse.compile(loop, strict=True)(xs)
    internal_errors.clear()


def test_a_bug_under_scan_and_odeint(monkeypatch, internal_errors):
    monkeypatch.setattr(operators, "binary", broken)
    xs = randn(30, 2, 3)
    with pytest.warns(loopfuse.FallbackWarning, match="internal error"):
        assert_same(scanned(xs), fresh_loop()(xs))
    with pytest.warns(loopfuse.FallbackWarning, match="internal error"):
        solution = loopfuse.odeint(lambda t, y: y * 0, xs[0], torch.tensor([0.0, 1.0]))
    assert_same(solution[1], xs[0])
    internal_errors.clear()


def test_the_users_error_is_only_pytorchs():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = h @ x
        return h

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        loopfuse.compile(loop)(randn(30, 2, 3))


def test_an_exception_that_the_step_handles_is_a_limit():
    def loop(xs):
        h = xs[0]
        for x in xs:
            try:
                h = h @ x
            except RuntimeError:
                h = torch.tanh(h + x)
        return h

    xs = randn(30, 2, 3)
    with pytest.warns(loopfuse.FallbackWarning, match="raises and handles RuntimeError"):
        assert_same(loopfuse.compile(loop)(xs), loop(xs))
