"""Puts a StepList in the place of a list that an exported loop adds to.

Nobody may keep the old list, which lacks the new elements. So references are counted.
"""

import ast
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from loopfuse._capture.record import Offer
from loopfuse._errors import Refusal
from loopfuse._export.step_list import StepList
from loopfuse._plan.places import Attribute, get_place, set_place
from loopfuse._source import names

_SHARED = Refusal(
    "the step adds to a list that something outside the loop holds too",
    "make the list just before the loop, in the same function",
)


def _references(values: list[Any], read: int) -> int:
    """Other than that of `values`."""
    lonely: list[Any] = [[]]
    return sys.getrefcount(values[read]) - sys.getrefcount(lonely[0])


def _keys_of(holder: Any) -> Iterator[Any]:
    if isinstance(holder, dict):
        yield from dict.keys(holder)
    elif type(holder) is list:
        yield from range(len(holder))
    elif isinstance(holder, CellType):
        yield Attribute("cell_contents")


def _is_only_indexed(loop: ast.AST, name: str) -> bool:
    """Then a tensor can stand for the list."""
    indexed = [
        node.value
        for node in ast.walk(loop)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and not isinstance(node.slice, ast.Slice | ast.Tuple)
    ]
    uses = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id == name]
    in_header = list(ast.walk(loop.iter)) if isinstance(loop, ast.For) else []
    return bool(uses) and all(use in indexed or use in in_header for use in uses)


class Holders:
    def __init__(self, offer: Offer) -> None:
        """Gives the offer plain values for the StepLists of earlier loops, where it can."""
        self._offer, self.variables = offer, offer.variables
        self.values: list[Any] = []  # what the plan's guard reads
        self.assigned: dict[str, Any] = {}  # new values of the variables
        self._stood_for: dict[int, StepList] = {}  # by the identity of an empty list
        site = offer.site
        for name, value in offer.variables.items():
            if not isinstance(value, StepList) or callable(site.loop) or name in offer.cells:
                continue
            if name in site.only_appended:
                self.variables[name] = []
                self._stood_for[id(self.variables[name])] = value
            elif _is_only_indexed(site.loop, name) and (block := value.as_tensor()) is not None:
                self.variables[name] = block

    def assign(self, holder: Any, key: Any, value: Any) -> None:
        set_place(self.assigned if holder is self.variables else holder, key, value)

    def earlier_parts(self, read: int) -> list[Any]:
        stood_for = self._stood_for.get(id(self.values[read]))
        return list(self.values[read]) if stood_for is None else stood_for.parts()

    def replacement(self, read: int, parts: list[Any]) -> Callable[[], object]:
        """What makes the list that the guard read have these parts."""
        values, loop = self.values, self._offer.site.loop
        if (stood_for := self._stood_for.get(id(values[read]))) is not None:
            values[read] = stood_for
            return functools.partial(stood_for.replace, parts)
        holders = {id(each): each for each in values if each is not values[read]}.values()
        places = [
            (h, key) for h in holders for key in _keys_of(h) if get_place(h, key) is values[read]
        ]
        # A frame holds its variables too, and can be given only those that the loop names.
        variables = {key for holder, key in places if holder is self.variables}
        in_frame = set() if callable(loop) else variables - self._offer.cells.keys()
        is_named = callable(loop) or in_frame <= names.names_in([loop])
        gc.collect()  # the recorder's objects are in cycles
        is_private = _references(values, read) == len(places) + len(in_frame)
        if not (is_named and is_private and type(values[read]) is list):
            raise _SHARED.copy()
        items = values[read] = StepList(parts)

        def put_everywhere() -> None:
            for holder, key in places:
                self.assign(holder, key, items)

        return put_everywhere
