import collections
import os
from pathlib import Path

import pytest
import torch

from loopfuse import _reports
from loopfuse._errors import InternalError

# Apart from the user's, and kept between runs, since building kernels takes most of the time.
os.environ["LOOPFUSE_CACHE"] = os.environ.get(
    "LOOPFUSE_TEST_CACHE", str(Path(__file__).parents[1] / "build" / "test-cache")
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test that is marked `one_in(n)`, all but every n-th are large."""
    seen = collections.Counter()
    for item in items:
        if (marker := item.get_closest_marker("one_in")) and not item.get_closest_marker("large"):
            if seen[item.function] % marker.args[0] != 0:
                item.add_marker(pytest.mark.large)
            seen[item.function] += 1


@pytest.fixture(autouse=True)
def warnings_start_afresh(monkeypatch):
    """A warning is given once, and must not be missed because another test has had it."""
    monkeypatch.setattr(_reports, "_warned", set())


@pytest.fixture(autouse=True)
def internal_errors(monkeypatch):
    """A bug that makes a loop fall back must not pass for a refusal that the test expects."""
    found, describe = [], _reports.describe

    def noting(place, refusal):
        if isinstance(refusal, InternalError):
            found.append(refusal.reason)
        return describe(place, refusal)

    monkeypatch.setattr(_reports, "describe", noting)
    yield found
    assert not found


@pytest.fixture
def ends_without_tf32():
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def lose_the_compiler(monkeypatch, tmp_path):
    """And the cache, whose kernels would serve without one."""

    def lose():
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path / "empty"))

    return lose
