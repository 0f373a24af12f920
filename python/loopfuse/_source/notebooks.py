"""The text of notebook cells that a magic such as `%%time` has run, under a made-up file name."""

import ast
import contextlib
import linecache
from collections.abc import Iterator
from typing import Any

from loopfuse._source.parsing import parse


def _bodies_in(cell: str) -> Iterator[str]:
    """IPython turns such a cell into a call, with the cell's body as its last argument."""
    with contextlib.suppress(SyntaxError):
        match parse(cell).body:
            case [ast.Expr(ast.Call(args=[_, _, ast.Constant(str(body))]))]:
                yield body


def magic_cells(namespace: dict[str, Any]) -> Iterator[str]:
    """As plain Python, newest first. `namespace` is a notebook's, or there are none."""
    shell = namespace["get_ipython"]() if "get_ipython" in namespace else None
    if shell is None:
        return
    for entry in reversed(list(linecache.cache.values())):
        lines = entry[2] if len(entry) > 2 else []
        if lines and lines[0].startswith("get_ipython().run_cell_magic("):
            cells = ["".join(lines)]
            while cells:  # one magic may stand under another
                cells = [shell.transform_cell(body) for body in _bodies_in(cells[0])]
                yield from cells
