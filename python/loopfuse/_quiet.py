"""Hides warnings on one thread. `warnings.catch_warnings` would swap the filters of all threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quietly() -> Iterator[None]:
    thread = threading.get_ident()

    class OnThisThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() == thread

    entry = "ignore", None, OnThisThread("OnThisThread", (Warning,), {}), None, 0
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        thread = 0  # another thread may have copied the filters meanwhile
        if entry in filters:
            filters.remove(entry)
