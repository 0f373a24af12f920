"""`ast.parse` for one thread at a time."""

import ast
import os
import threading

# CPython 3.11 counts the depth of the tree in a global. If the garbage collector lets another
# thread parse meanwhile, the count is off, and one of them gets a SystemError.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def parse(text: str) -> ast.Module:
    with _lock:
        return ast.parse(text)
