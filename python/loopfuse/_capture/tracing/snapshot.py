"""Finds and undoes what code changes that is not interpreted, but really run."""

import functools
import itertools
import operator
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from loopfuse._plan.places import MISSING, get_place
from loopfuse._source.origins import is_library_code

MOST_OBJECTS = 10_000  # nearest first, so that a data set within reach costs little
_OPAQUE = (*weakref.ProxyTypes, Tensor, ModuleType, str, bytes, int, float, type(None))
_IMPLICIT_NAMES = ("__call__", "forward", "_modules", "_buffers", "_parameters")


def names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in_code(constant)


def _base_of(container: Any) -> Any:
    """Its built-in class, whose methods show and change it as it really is."""
    kinds = OrderedDict, dict, list, set, deque
    return next(kind for kind in kinds if isinstance(container, kind))


def contents_of(container: Any) -> list[Any]:
    base = _base_of(container)
    values = base.values(container) if isinstance(container, dict) else []
    return [*base.__iter__(container), *values]


def _differs(container: Any, contents: list[Any]) -> bool:
    now = contents_of(container)
    return len(now) != len(contents) or any(map(operator.is_not, now, contents))


def refill(container: Any, contents: list[Any]) -> None:
    """Give the container these contents again. If it still has them, it is not written to."""
    if not _differs(container, contents):
        return
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


class Snapshot:
    """The variables, attributes and containers that a function can reach by the names in its code.

    Whatever it does not name may belong to another thread, and is left alone.
    """

    def __init__(self, function: Any, names: Iterable[str] = ()) -> None:
        self._names = {*_IMPLICIT_NAMES, *names}
        self.functions: set[CodeType] = set()  # the user's, that it may call
        known = 0
        while known < len(self._names):  # each walk may find code that names more
            known = len(self._names)
            self._containers: list[tuple[Any, list[Any]]] = []
            self._places: list[tuple[Any, str, Any]] = []
            self._walk(function)

    def _walk(self, function: Any) -> None:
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
            self._containers.append((value, contents_of(value)))
            return self._containers[-1][1]
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, CellType):
            return self._note_places(value, ["cell_contents"])
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, FunctionType):
            names = set() if is_library_code(value) else set(names_in_code(value.__code__))
            self._names |= names
            self.functions |= {value.__code__} if names else set()
            variables = self._note_places(value.__globals__, names)
            attributes = self._note_places(vars(value), self._names)
            return [*variables, *attributes, value.__closure__, value.__defaults__]
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if name in self._names}
            self._note_places(value, [n for n, x in members.items() if isinstance(x, int | float)])
            return [*members.values(), *value.__bases__]
        slots = self._names.intersection(getattr(type(value), "__slots__", ()))
        found = [type(value), *self._note_places(value, slots)]
        if type(value).__dictoffset__:
            found += self._note_places(vars(value), self._names)
        return found

    def values(self) -> Iterator[Any]:
        """All that the containers and places held."""
        yield from (value for _, contents in self._containers for value in contents)
        yield from (value for _, _, value in self._places)

    def changes(self) -> Iterator[tuple[Any, str, Any]]:
        """Each value that is new where it is, after what holds it and under which name, if any."""
        for container, before in self._containers:
            for old, new in itertools.zip_longest(before, contents_of(container)):
                if new is not old:
                    yield container, "", new
        for holder, name, before in self._places:
            if (now := get_place(holder, name)) is not before:
                yield holder, name, now

    def restore(self) -> bool:
        """Whether anything had changed."""
        has_changed = False
        for container, before in self._containers:
            has_changed |= _differs(container, before)
            refill(container, before)
        for holder, name, before in self._places:
            if get_place(holder, name) is not before:
                put_back(holder, name, before)
                has_changed = True
        return has_changed


def put_back(holder: Any, name: str, value: Any) -> None:
    is_namespace = isinstance(holder, dict)
    if value is MISSING:
        (operator.delitem if is_namespace else delattr)(holder, name)
    else:
        (operator.setitem if is_namespace else setattr)(holder, name, value)
