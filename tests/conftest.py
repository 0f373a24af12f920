import pytest

from loopfuse._launch import reports


@pytest.fixture(autouse=True)
def warnings_start_afresh(monkeypatch):
    """A warning is given once, and must not be missed because another test has had it."""
    monkeypatch.setattr(reports, "_warned", set())
