"""Finds and undoes what a function without source text changes: recording really runs it."""

import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from loopfuse._capture.world import MISSING, get_place
from loopfuse._rewrite.origins import is_library_code

MOST_OBJECTS = 10_000  # nearest first, so that a data set within reach costs little
_OPAQUE = (Tensor, ModuleType, str, bytes, int, float, type(None))
_IS_HEAP_TYPE = 1 << 9


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Snapshot:
    """The variables, attributes and containers that a function can reach."""

    def __init__(self, function: Any) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._places: list[tuple[Any, str, Any]] = []
        seen, waiting = {id(function): function}, deque([function])
        while waiting:
            for value in self._note(waiting.popleft()):
                if len(seen) >= MOST_OBJECTS:
                    break
                if not isinstance(value, _OPAQUE) and id(value) not in seen:
                    seen[id(value)] = value
                    waiting.append(value)

    def _note_places(self, holder: Any, names: Iterable[str]) -> list[Any]:
        places = [(holder, name, get_place(holder, name)) for name in names]
        self._places += places
        return [value for _, _, value in places]

    def _note(self, value: Any) -> list[Any]:
        """Returns what it leads to."""
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, _contents(value)))
            return self._containers[-1][1]
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, CellType):
            return self._note_places(value, ["cell_contents"])
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            names = () if is_library_code(value) else set(_names_in(value.__code__))
            variables = self._note_places(value.__globals__, names)
            return [*variables, value.__closure__, value.__defaults__, vars(value)]
        if isinstance(value, type):
            if not value.__flags__ & _IS_HEAP_TYPE or value.__module__.startswith("torch."):
                return []
            numbers = [name for name, item in vars(value).items() if isinstance(item, int | float)]
            return [*self._note_places(value, numbers), *vars(value).values(), *value.__bases__]
        slots = self._note_places(value, getattr(type(value), "__slots__", ()))
        return [*slots, getattr(value, "__dict__", None), type(value)]

    def restore(self) -> bool:
        """Whether anything had changed."""
        has_changed = False
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or any(map(operator.is_not, now, before)):
                _refill(container, before)
                has_changed = True
        for holder, name, before in self._places:
            if get_place(holder, name) is not before:
                _put_back(holder, name, before)
                has_changed = True
        return has_changed


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _put_back(holder: Any, name: str, value: Any) -> None:
    is_namespace = isinstance(holder, dict)
    if value is MISSING:
        (operator.delitem if is_namespace else delattr)(holder, name)
    else:
        (operator.setitem if is_namespace else setattr)(holder, name, value)
