"""Code that a notebook has compiled from other text than its file's. These do what IPython does."""

import ast
import linecache
import types

import pytest

import loopfuse
from oracle import assert_fuses, assert_same, randn

SOURCE = """
import torch

def run(xs):
    h = xs[0]

    for x in xs:  # a comment
        h = torch.tanh(
            {gain} * h + x
        )
    return h
"""


def run_timed_cell(monkeypatch, namespace, body):
    cell = f"get_ipython().run_cell_magic('time', '', {body!r})\n"
    name = f"<ipython-input-{hash(body)}>"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, [cell], name))
    exec(compile(body, "<timed exec>", "exec"), namespace)
    return namespace["run"]


def test_each_version_of_a_timed_cell_fuses_as_itself(monkeypatch):
    shell = types.SimpleNamespace(transform_cell=str.lstrip)
    namespace = {"get_ipython": lambda: shell}
    versions = [run_timed_cell(monkeypatch, namespace, SOURCE.format(gain=g)) for g in (0.5, 0.7)]
    for version in versions:
        assert_fuses(version, randn(20, 2, 3))


def imported(path):
    path.write_text(SOURCE.format(gain=0.5))
    namespace = {}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    return namespace


def test_a_function_that_autoreload_has_patched(tmp_path):
    path = tmp_path / "model.py"
    run, xs = imported(path)["run"], randn(20, 2, 3)
    compiled = loopfuse.compile(run, strict=True)
    compiled(xs)
    path.write_text(SOURCE.format(gain=0.75))
    patch = {}
    exec(compile(ast.unparse(ast.parse(path.read_text()).body[1]), str(path), "exec"), patch)
    run.__code__ = patch["run"].__code__
    assert_same(compiled(xs), run(xs))
    (report,) = loopfuse.explain(compiled, xs).loops
    assert (report.fused, report.line) == (True, 7)


def test_an_edit_that_was_not_reloaded_is_not_taken_for_the_source(tmp_path):
    path = tmp_path / "model.py"
    run, xs = imported(path)["run"], randn(20, 2, 3)
    path.write_text("\n" + SOURCE.format(gain=0.75))
    with pytest.warns(loopfuse.FallbackWarning, match="has changed"):
        assert_same(loopfuse.compile(run)(xs), run(xs))
